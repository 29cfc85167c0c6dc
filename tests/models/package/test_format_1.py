"""Packages that users have stored must open in every later release.

`format_1` holds tiny models of made-up data, packed by the first release, and their values by brute
force through each library's own predict. Never make them again: add a directory for a new format.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.support.packages import phi_of
from whyphi.models.package import open_package, read_manifest
from whyphi.models.policy import ModelPolicy

DIRECTORY = Path(__file__).parent / "format_1"
EXPECTED = json.loads((DIRECTORY / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED["packages"])
def test_a_stored_package_still_gives_its_values(name):
    case, package = EXPECTED["packages"][name], (DIRECTORY / f"{name}.whyphi").read_bytes()
    assert read_manifest(package).format == 1
    model = open_package(package, ModelPolicy())
    row = {feature: EXPECTED["row"][feature] for feature in case["phi"]}
    phi = phi_of(model, row, pd.DataFrame(EXPECTED["background"]), case["scale"])
    np.testing.assert_allclose(phi, list(case["phi"].values()), atol=model.signature.tolerance)
