// Pages are made by the server. This only loads parts of them, and copies text.

const REFRESH_MILLISECONDS = 700;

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

for (const place of document.querySelectorAll("[data-load]")) {
  load(place, place.dataset.load).catch((error) => {
    const notice = Object.assign(document.createElement("p"), { className: "notice" });
    notice.textContent = error.message;
    place.replaceChildren(notice);
  });
}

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
