"""The owner's modules are deleted before their pickle is opened, in another process."""

import importlib
import shutil
import subprocess
import sys

import pytest

from whyphi.models.runtimes.worker import pickling

FILES = {
    "__init__.py": "",
    "config.py": "import threading\nRATE = 3\nPASSWORD = 'hunter2'\nLOCK = threading.Lock()",
    "late.py": "def plus_one(x):\n    return x + 1",
    "steps.py": "def double(x):\n    return 2 * x",
    "model.py": """
import dataclasses, enum, functools
from acme_project import config, steps

class Kind(enum.Enum):
    PLAIN = 1

@functools.lru_cache(maxsize=8)
def rate():
    return config.RATE

@dataclasses.dataclass
class Model:
    kind: Kind = Kind.PLAIN

    def __call__(self, x):
        import yaml
        from .late import plus_one
        return plus_one(x) * rate() * self.kind.value + yaml.safe_load("10")

def by_name(x, name="dou" + "ble"):
    return getattr(steps, name)(x)
""",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "acme_project").mkdir()
    for name, text in FILES.items():
        (tmp_path / "acme_project" / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("acme_project.model")
    for name in [name for name in sys.modules if name.startswith("acme_project")]:
        del sys.modules[name]


def elsewhere(data, tmp_path):
    shutil.rmtree(tmp_path / "acme_project")
    script = f"import sys, {pickling.__name__} as p; print(p.loads(sys.stdin.buffer.read())(1))"
    return int(subprocess.check_output([sys.executable, "-c", script], input=data))


def test_the_owners_modules_travel_with_only_what_the_code_uses(project, tmp_path):
    model = project.Model()
    expected = model(1)
    data, requirements = pickling.dumps(model)
    assert elsewhere(data, tmp_path) == expected == 16
    assert b"hunter2" not in data
    assert requirements.imported == ["cloudpickle", "pyyaml"]


def test_code_that_looks_names_up_gets_whole_modules(project, tmp_path):
    assert elsewhere(pickling.dumps(project.by_name)[0], tmp_path) == 2
