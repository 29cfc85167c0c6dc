"""Builds environments with the real uv, from tiny wheels that the tests make."""

import functools
import re
import shutil
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import packages_distributions
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
from packaging.utils import canonicalize_name
from pydantic import ValidationError

import whyphi
from whyphi.models.policy import ModelPolicy
from whyphi.models.runtimes.worker.environments import environment_for
from whyphi.models.runtimes.worker.pool import WorkerPool
from whyphi.models.runtimes.worker.requirements import PYTHON, Requirements, requirements_of
from whyphi.schemas.errors import ModelRefused

NEEDS = Requirements(python=PYTHON, imported=["acme"], versions={"acme": "1.0"}, support={})


def make_wheel(folder, project, version="1.0", files=None):
    stem = f"{project.replace('-', '_')}-{version}"
    members = (files or {}) | {
        f"{stem}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {project}\nVersion: {version}",
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
    }
    members[f"{stem}.dist-info/RECORD"] = "".join(f"{name},,\n" for name in members)
    (folder / project).mkdir(exist_ok=True)
    for place in (folder, folder / project):  # as a wheelhouse has it, and as an index does
        with ZipFile(place / f"{stem}-py3-none-any.whl", "w") as wheel:
            for name, text in members.items():
                wheel.writestr(name, text)


@pytest.fixture
def policy(tmp_path):
    (wheelhouse := tmp_path / "wheelhouse").mkdir()
    for project in {*NEEDS.to_install()} - {"acme"}:
        make_wheel(wheelhouse, project)
    return ModelPolicy(wheelhouse=wheelhouse, environment_dir=tmp_path / "environments")


def test_the_servers_own_libraries_are_used_if_they_match(policy):
    environment = environment_for(requirements_of(["lightgbm"]), policy)
    assert str(Path(np.__file__).parent.parent) in environment.sites
    assert not policy.environment_dir.exists()


def test_the_pinned_version_is_installed_once_and_shared(policy):
    for version in ("1.0", "2.0"):
        make_wheel(policy.wheelhouse, "acme", version, {"acme.py": f"version = {version}"})
    with ThreadPoolExecutor(3) as threads:
        [site] = {each.sites[0] for each in threads.map(environment_for, [NEEDS] * 3, [policy] * 3)}
    assert Path(site, "acme.py").read_text() == "version = 1.0"
    shutil.rmtree(policy.wheelhouse)
    assert environment_for(NEEDS, policy).sites == [site]


def test_a_wheels_start_up_code_runs_only_confined(policy, tmp_path):
    hook = f"import pathlib; pathlib.Path({str(tmp_path / 'escaped')!r}).touch()"
    make_wheel(policy.wheelhouse, "acme", files={"acme.pth": hook})
    with pytest.raises(ModelRefused, match="No module named"):  # these wheels are empty
        WorkerPool({}, b"", NEEDS, policy)
    assert not (tmp_path / "escaped").exists()


def test_a_source_archive_is_never_built(policy, tmp_path):
    (tmp_path / "setup.py").write_text(f"open({str(tmp_path / 'built')!r}, 'w')")
    with tarfile.open(policy.wheelhouse / "acme-1.0.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "setup.py", "acme-1.0/setup.py")
    with pytest.raises(ModelRefused, match=r"needs acme==1.0.*add .* to WHYPHI_WHEELHOUSE"):
        environment_for(NEEDS, policy)
    assert not (tmp_path / "built").exists()
    make_wheel(policy.wheelhouse, "acme")
    assert environment_for(NEEDS, policy)


def test_the_operators_index_is_used_and_its_address_is_never_shown(policy, tmp_path):
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as index:
        threading.Thread(target=index.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://ops:token@127.0.0.1:{index.server_port}/wheelhouse"
        remote = ModelPolicy(package_index=address, environment_dir=policy.environment_dir)
        with pytest.raises(ModelRefused, match=r"acme==1.0.*WHYPHI_PACKAGE_INDEX") as refusal:
            environment_for(NEEDS, remote)
        assert "token" not in str(refusal.value)
        make_wheel(policy.wheelhouse, "acme", files={"acme.py": ""})
        assert Path(environment_for(NEEDS, remote).sites[0], "acme.py").exists()
        index.shutdown()


def test_a_built_environment_has_all_that_whyphi_imports_in_a_worker():
    source = Path(whyphi.__file__).parent
    layers = ("models", "tables", "shapley", "schemas")
    text = "".join(file.read_text() for each in layers for file in (source / each).rglob("*.py"))
    imported = set(re.findall(r"^(?:from (?=\S+ import)|import )(\w+)", text, re.MULTILINE))
    # A model's own library comes with it, and no worker calls a remote model.
    imported -= {"whyphi", "catboost", "lightgbm", "onnx", "onnxruntime", "xgboost", "httpx"}
    pinned, projects = requirements_of([]), packages_distributions()
    for module in imported - sys.stdlib_module_names:
        assert canonicalize_name(projects[module][0]) in pinned.versions | pinned.support


def test_a_missing_python_is_named(policy):
    with pytest.raises(ModelRefused, match=r"`uv python install 3.99`"):
        environment_for(NEEDS.model_copy(update={"python": "3.99"}), policy)


@pytest.mark.parametrize(
    "change",
    [
        {"imported": ["--index-url=elsewhere"]},
        {"imported": ["acme @ file:///acme.whl"]},
        {"imported": ["acme\n"]},
        {"imported": ["acme.whl"]},
        {"versions": {"acme": "1.0\n--find-links ."}},
        {"python": "/bin/sh"},
    ],
)
def test_an_upload_cannot_name_a_source(change):
    with pytest.raises(ValidationError):
        Requirements(**NEEDS.model_dump() | change)
