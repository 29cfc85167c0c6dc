"""Opens uploads in a process of their own, with limits on time and memory."""

import pickle
import threading

from whyphi.models.formats import library_needed
from whyphi.models.policy import ModelPolicy
from whyphi.models.runtimes.sandbox.process import run_worker
from whyphi.schemas.errors import Problem, from_problem, invalid_field
from whyphi.schemas.specs import ModelSpec
from whyphi.tables.table import Table

# Each worker may take all the memory that the policy allows. Further uploads wait their turn.
_WORKERS = threading.BoundedSemaphore(4)


def inspect_upload(
    upload: bytes | None, spec: ModelSpec, background: Table, policy: ModelPolicy
) -> bytes:
    """Load and verify a model file, or `spec.remote`, and return it as a package.

    Blocks until that is done. The package has been opened under `policy`, and has predicted on
    the background, which comes without its weight column.
    """
    if (upload is None) == (spec.remote is None):
        raise invalid_field("model", "Send either the part `model` or `remote` in the spec.")
    library = None if upload is None else library_needed(upload)
    wanted = spec.remote and spec.remote.credential
    credentials = {name: each for name, each in policy.remote_credentials.items() if name == wanted}
    policy = policy.model_copy(update={"remote_credentials": credentials})
    # Pickles go only this way, made of our own objects. The upload stays bytes inside.
    request = pickle.dumps((upload, spec, background, policy))
    with _WORKERS:
        problem, package = run_worker(request, library, policy)
    if problem:
        raise from_problem(Problem.model_validate_json(problem))
    return package
