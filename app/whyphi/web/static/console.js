// Pages are made by the server. This loads parts of them, guards forms, and copies text.

const REFRESH_MILLISECONDS = 700;
const BUSY_MILLISECONDS = 3000;

// Puts the `data-part` of another page in `place`, or follows that page to where it leads.
async function load(place, url) {
  const response = await fetch(url);
  if (response.redirected) return location.replace(response.url);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const part = page.querySelector("[data-part]");
  if (!part) throw new Error(`The server answered ${response.status}.`);
  if (!response.ok) throw new Error(part.textContent);
  show(place, part);
  return part;
}

// Whatever has not changed stays, so that a button survives being clicked or focused.
function show(place, part) {
  const [old, fresh] = [[...place.childNodes], [...part.childNodes]];
  const isAlike = place.tagName === part.tagName && old.length && old.length === fresh.length;
  if (!isAlike) return place.replaceChildren(...fresh);
  fresh.forEach((node, index) => {
    if (node.isEqualNode(old[index])) return;
    if (node.cloneNode().isEqualNode(old[index].cloneNode())) show(old[index], node);
    else old[index].replaceWith(node);
  });
}

const placeholders = new Map(); // what a place shows while it waits, by its part's path

function fill(place, query) {
  const path = place.dataset.load.split("?")[0];
  if (!placeholders.has(path)) placeholders.set(path, place);
  // A new element, so that a slow earlier request can't overwrite this one's part.
  const fresh = placeholders.get(path).cloneNode(true);
  place.replaceWith(fresh);
  load(fresh, query ? path + query : place.dataset.load).catch((error) => {
    const notice = Object.assign(document.createElement("p"), { className: "notice" });
    notice.textContent = error.message;
    fresh.replaceChildren(notice);
  });
}
document.querySelectorAll("[data-load]").forEach((place) => fill(place));

// A form with `data-shows` loads that element's parts again, and leaves what was typed elsewhere.
function showAgain(form) {
  const query = `?${new URLSearchParams(new FormData(form))}`;
  for (const place of document.querySelectorAll(`#${form.dataset.shows} [data-load]`)) {
    fill(place, query);
  }
  history.replaceState(null, "", query);
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.dataset.shows) {
    event.preventDefault();
    showAgain(form);
  } else if (form.hasAttribute("aria-busy")) {
    event.preventDefault(); // a double press
  } else if (form.method === "post") {
    form.setAttribute("aria-busy", "true");
    // After a download, or if the reader stops the request, the page stays.
    setTimeout(() => form.removeAttribute("aria-busy"), BUSY_MILLISECONDS);
  }
});
document.addEventListener("input", ({ target }) => target.form?.removeAttribute("aria-busy"));

async function keepFresh(place) {
  const stale = document.querySelector("[data-stale]");
  for (let isLive = true; isLive; ) {
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS));
    if (document.hidden) continue;
    try {
      isLive = (await load(place, location.href))?.hasAttribute("data-live");
      stale.hidden = true;
    } catch {
      stale.hidden = false; // jobs outlive a restart of the server, so keep asking
    }
  }
}
document.querySelectorAll("[data-live]").forEach(keepFresh);

document.addEventListener("change", ({ target }) => {
  const twin = document.forms[target.form?.dataset.copiesTo]?.elements[target.name];
  if (twin) twin.value = target.value;
  if (!target.dataset.chart) return;
  const picture = target.closest("label").nextElementSibling;
  for (const image of picture.children) {
    const attribute = image.srcset ? "srcset" : "src";
    const url = new URL(image[attribute], location.href);
    url.searchParams.set(target.dataset.chart, target.value);
    image[attribute] = url;
  }
});

document.addEventListener("click", async ({ target }) => {
  if (!target.dataset.copy) return;
  const source = document.getElementById(target.dataset.copy);
  try {
    await navigator.clipboard.writeText(source.textContent);
    target.textContent = "Copied";
  } catch {
    // Over plain HTTP there is no clipboard, so the text is selected for copying by hand.
    source.closest("details")?.setAttribute("open", "");
    source.scrollIntoView({ block: "center" });
    getSelection().selectAllChildren(source);
  }
});
