"""What the package offers, and what using it loads."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import whyphi
from tests.support.examples import APPLICANT
from tests.support.server import ADMIN_KEY

SURFACE = ["AsyncClient", "Client", "Explainer", "Explanations", "WhyphiError"]


def public(kind):
    return {name for name in dir(kind) if not name.startswith("_")}


def test_the_public_surface_is_pinned():
    assert whyphi.__all__ == SURFACE
    assert [getattr(whyphi, name).__name__ for name in SURFACE] == SURFACE
    stub = ast.parse(Path(whyphi.__file__).with_suffix(".pyi").read_text())
    imports = [node for node in stub.body if isinstance(node, ast.ImportFrom)]
    assert sorted(each.name for node in imports for each in node.names) == SURFACE


def test_both_clients_have_the_same_methods_and_the_manual_names_each():
    assert public(whyphi.Client) ^ public(whyphi.AsyncClient) == {"close", "aclose"}
    assert [*inspect.signature(whyphi.Client.explain).parameters][1:3] == ["model", "row"]
    manual = (Path(__file__).parents[2] / "docs/client.md").read_text()
    assert {name for name in public(whyphi.Client) if f"{name}(" not in manual} == set()


def test_using_the_client_loads_nothing_heavy(any_server):
    script = f"""
import sys, numpy, whyphi
with whyphi.Client({any_server.url!r}, {ADMIN_KEY!r}) as client:
    client.record(client.explain("credit", {APPLICANT!r}).id)
    client.explain_batch("credit", [{APPLICANT!r}])
    client.explain_batch("neighbours", numpy.zeros((1, 12)))
    client.model("credit")
print(*sys.modules)
"""
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    heavy = "numba pandas pyarrow sklearn matplotlib fastapi sqlalchemy whyphi.api whyphi.service"
    assert set(heavy.split()) & set(loaded.stdout.decode().split()) == set()
