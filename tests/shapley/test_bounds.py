"""Kernels don't check their indices, so the tests are also run on kernels that do."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

# The overrun stays inside the array that the view is cut from, so it is harmless unchecked.
OVERRUN = """
import numpy as np
from whyphi.shapley.game import list_players
try:
    list_players(np.ones(3, bool), np.zeros(3, np.int64)[:1])
except IndexError:
    print("caught")
"""


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def test_checked_and_unchecked_kernels_are_cached_apart(tmp_path):
    for checked, expected in [("0", ""), ("1", "caught"), ("0", "")]:
        settings = {"NUMBA_BOUNDSCHECK": checked, "WHYPHI_KERNEL_CACHE": str(tmp_path)}
        assert python("-c", OVERRUN, **settings) == expected


@pytest.mark.soak
def test_no_kernel_indexes_out_of_bounds():
    assert python("-c", OVERRUN, NUMBA_BOUNDSCHECK="1") == "caught"
    python("-m", "pytest", "-q", "tests/shapley", "tests/explain", NUMBA_BOUNDSCHECK="1")


def test_a_kernel_outside_shapley_compiles_again_after_its_class_is_renamed(tmp_path):
    source = (
        "from typing import NamedTuple\n"
        "from whyphi.shapley.native.compiled import compiled\n"
        "class NAME(NamedTuple):\n    size: int\n"
        "@compiled()\ndef doubled(box):\n    return 2 * box.size\n"
        "print(doubled(NAME(21)))\n"
    )
    environment = os.environ | {"WHYPHI_KERNEL_CACHE": str(tmp_path / "cache")}
    for name in ("Before", "Afterwards"):
        (tmp_path / "kernel.py").write_text(source.replace("NAME", name))
        command = [sys.executable, "-c", "import kernel"]
        assert subprocess.check_output(command, cwd=tmp_path, env=environment) == b"42\n"
