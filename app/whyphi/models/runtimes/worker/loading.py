"""In a worker, turns a stored model into the functions that the server calls."""

from base64 import b64decode
from collections.abc import Callable
from typing import Any

from whyphi.models.adapters.function import Function
from whyphi.models.building import black_boxes
from whyphi.models.engineering import split
from whyphi.models.formats import NO_LIMIT_MB
from whyphi.models.fronts import transform_of
from whyphi.models.package.contents import load_intake
from whyphi.models.runtimes.worker import pickling
from whyphi.schemas.signature import Signature
from whyphi.shapley.arrays import Floats
from whyphi.tables.rows import Rows


def load(task: dict[str, Any], data: bytes) -> dict[str, Callable[[Rows], Floats | Rows]]:
    """The model's own prediction on each scale, by the scale's name, and any first half."""
    signature = Signature(**task["signature"])
    if task["format"] == "pickle":
        saved = pickling.loads(data)
        fitted = Function(**saved) if "takes_frame" in saved else saved["model"]
    else:
        from whyphi.models.package import skops

        fitted = skops.load(data, NO_LIMIT_MB, trust_all=True)
    if signature.explain_after is not None:
        return {"engineered": split(fitted, signature.explain_after).transform(signature)}
    scorers = black_boxes(fitted, signature, dict.fromkeys(signature.units, ""))
    functions: dict[str, Callable[[Rows], Floats | Rows]] = {
        scale: scorer.predict for scale, scorer in scorers.items()
    }
    if "intake" in task:
        arrays = {name: b64decode(each) for name, each in task["arrays"].items()}
        intake = load_intake(task["intake"], arrays)
        functions["front"] = transform_of(fitted, signature, saved["front"], intake)
    return functions
