"""A model that needs its owner's code: pickled where it was fitted, and called through workers."""

from base64 import b64encode
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np

from whyphi.models.adapters import front_calls, function, library_of
from whyphi.models.encoders import unchanged
from whyphi.models.model import BlackBox, Front, Scorer
from whyphi.models.package.contents import Contents, LibraryFile, dump_intake
from whyphi.models.policy import ModelPolicy
from whyphi.models.runtimes.worker import pickling
from whyphi.models.runtimes.worker.pool import WorkerPool
from whyphi.models.runtimes.worker.requirements import Requirements
from whyphi.schemas.base import Scale
from whyphi.schemas.errors import ModelRefused, RemoteFailure
from whyphi.schemas.signature import Signature
from whyphi.tables.rows import Rows

_NO_REASON = "The model's own code computes this scale."


def dump_code(
    fitted: Any, signature: Signature, fronted: dict[Scale, Scorer]
) -> tuple[LibraryFile, Requirements]:
    """The pickle holds a dict with no class of whyphi's in it. `worker.loading` reads its keys."""
    saved = fitted.parts() if isinstance(fitted, function.Function) else {"model": fitted}
    if (front := _front_of(fronted)) is not None:
        saved["front"] = front.code
    try:
        # Code can use the methods of a Polars frame without importing Polars.
        also = ["polars"] if signature.container == "polars" else []
        data, requirements = pickling.dumps(saved, also, by_value=[front_calls])
    except Exception as error:  # an object's own hooks may raise anything
        raise ModelRefused(
            f"{_part_at_fault(fitted)} can't be pickled ({type(error).__name__}: {error}). Remove "
            "that object from it, and from the globals that its code uses."
        ) from error
    return LibraryFile("pickle", data), requirements


def _front_of(fronted: dict[Scale, Scorer]) -> Front | None:
    return next((cast(Front, each.encoder) for each in fronted.values()), None)


def _part_at_fault(fitted: Any) -> str:
    if library_of(fitted) == "scikit_learn":
        from whyphi.models.adapters.scikit_learn.structure import named_steps

        for name, step in reversed(list(named_steps(fitted))):  # the innermost first
            try:
                pickling.dumps(step)
            except Exception:
                return f"The model's step {name!r}"
    return "The model"


def worker_scorers(
    file: LibraryFile,
    requirements: Requirements | None,
    contents: Contents,
    signature: Signature,
    policy: ModelPolicy,
) -> dict[Scale, Scorer]:
    """Start a pool of workers, and give a scorer for each scale. The pool lasts as they do."""
    task = {"format": file.format, "signature": signature.model_dump(mode="json")}
    if (front := _front_of(contents.fronted)) is not None:
        arrays: dict[str, bytes] = {}
        task["intake"] = dump_intake(front.intake, arrays)
        task["arrays"] = {name: b64encode(each).decode() for name, each in arrays.items()}
    pool = WorkerPool(task, file.data, requirements, policy)

    encoder, width = unchanged(len(signature.features)), signature.n_outputs
    scorers = {}
    for scale in signature.units:
        reason = contents.reasons.get(scale, _NO_REASON)
        scorers[scale] = Scorer(encoder, BlackBox(partial(pool.call, scale, width), reason))
    if front is not None:  # only the front runs in the workers, and the head in our kernels
        front = front._replace(transform=partial(pool.call, "front", len(front.reads)))
        scorers |= {scale: each._replace(encoder=front) for scale, each in contents.fronted.items()}
    return scorers


def worker_transform(
    file: LibraryFile, requirements: Requirements | None, signature: Signature, policy: ModelPolicy
) -> Callable[[Rows], Rows]:
    """Start a pool of workers that make the signature's engineered columns."""
    task = {"format": file.format, "signature": signature.model_dump(mode="json")}
    pool, columns = WorkerPool(task, file.data, requirements, policy), signature.engineered
    is_label = np.array([column.type != "number" for column in columns])
    counts = np.array([len(column.categories) for column in columns])[is_label]

    def transform(rows: Rows) -> Rows:
        made = pool.transform("engineered", len(columns), rows)
        codes = made.values[:, is_label]  # which will be used as indices
        is_stray = (codes < -len(made.unseen)) | (codes >= counts) | (codes % 1 > 0)
        if is_stray.any() or not all(isinstance(each, str | int | float) for each in made.unseen):
            raise RemoteFailure("The model's code gave labels that it lacks.", code="model_crashed")
        return made

    return transform
