"""Which key goes to which address. Nothing here opens a connection to another machine."""

import httpx
import pytest

import whyphi
from tests.support.server import ADMIN_KEY, free_port
from whyphi.client import access
from whyphi.schemas.errors import InvalidInput, Unauthorized
from whyphi.service import settings


@pytest.fixture(autouse=True)
def _local_server_files(tmp_path, monkeypatch):
    for name in ("URL", "KEY", "ADMIN_KEY", "DATA_DIR"):
        monkeypatch.delenv(f"WHYPHI_{name}", raising=False)
    monkeypatch.chdir(tmp_path)
    defaults = settings.Settings()
    defaults.data_dir.mkdir()
    (defaults.data_dir / "admin.key").write_text("from-file\n")


def key_for(url, given=None):
    return access.find_key(given, access.find_url(url))


def test_the_default_address_is_the_servers():
    defaults = settings.Settings()
    assert access.find_url(None) == f"http://{defaults.host}:{defaults.port}"


@pytest.mark.parametrize("url", [None, "http://localhost:1", "http://[::1]", "https://127.0.0.2"])
def test_keys_are_found_in_order_for_a_local_server(url, monkeypatch):
    assert key_for(url) == "from-file"
    monkeypatch.setenv("WHYPHI_ADMIN_KEY", "admin")
    assert key_for(url) == "admin"
    monkeypatch.setenv("WHYPHI_KEY", "own")
    assert key_for(url) == "own"
    assert key_for(url, "given\n") == "given"


@pytest.mark.parametrize("host", ["a.invalid", "localhost.invalid", "127.0.0.1.invalid"])
def test_the_admin_key_stays_on_this_machine(host, monkeypatch):
    monkeypatch.setenv("WHYPHI_ADMIN_KEY", "admin")
    with pytest.raises(Unauthorized, match="WHYPHI_KEY"):
        key_for(f"http://{host}")


@pytest.mark.parametrize("key", ["", "a\r\nb", "clé"])
def test_a_broken_key_is_refused_and_not_replaced_by_the_admin_key(key):
    with pytest.raises(Unauthorized, match="Copy it again"):
        key_for(None, key)


@pytest.mark.parametrize("url", ["localhost:8000", "ftp://a", "http://u:secret@a", "http://a:x"])
def test_a_bad_address_is_refused_without_repeating_it(url):
    with pytest.raises(InvalidInput, match=r"^url: Give the server's address in the form [^ ]+$"):
        access.find_url(url)


def test_a_local_server_is_not_called_through_a_proxy(any_server, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("WHYPHI_URL", any_server.url)
    with whyphi.Client(key=ADMIN_KEY, retries=0) as client:
        assert client.models()
        assert ADMIN_KEY not in repr(client)


def test_a_server_under_a_prefix():
    paths = []

    def answer(request):
        paths.append(request.url.path)
        return httpx.Response(200, json={"items": []})

    with whyphi.Client(
        "http://localhost/why", "k", transport=httpx.MockTransport(answer)
    ) as client:
        client.models()
    assert paths == ["/why/models"]
