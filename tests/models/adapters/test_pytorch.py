"""Untrained networks as PyTorch 2.13's two exporters wrote them, with PyTorch's own outputs."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import whyphi
from tests.support.models import assert_matches

FILES = Path(__file__).parent / "pytorch"
OUTPUTS = json.loads((FILES / "outputs.json").read_text())
ROWS = np.float32(OUTPUTS["rows"])


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
@pytest.mark.parametrize("network", ["normalised", "module", "softmax"])
def test_an_export(network, exporter):
    path = FILES / f"{network}-{exporter}.onnx"
    session = onnxruntime.InferenceSession(path)

    def run(rows):
        outputs = np.vstack(
            [session.run(None, {session.get_inputs()[0].name: row[None]})[0] for row in rows]
        )
        return np.hstack([1 - outputs, outputs]) if network == "normalised" else outputs

    explainer = whyphi.Explainer(onnx.load(path), ROWS[:6])
    result = assert_matches(explainer, ROWS[:6], ROWS[6:], run)
    own = np.array(OUTPUTS[network])[6:]
    np.testing.assert_allclose(
        result.prediction, own[[0, 1], result.target_index % own.shape[1]], atol=1e-6
    )

    # So close to its reference the network is linear, and every method must agree.
    near = ROWS[:1] + np.float32(1e-4)
    explainer = whyphi.Explainer(onnx.load(path), ROWS[:1])
    exact = explainer.explain(near).phi
    for method in ("deep", "gradient"):
        estimate = explainer.explain(near, explainer=method).phi
        np.testing.assert_allclose(estimate, exact, atol=1e-3 * np.abs(exact).max())
