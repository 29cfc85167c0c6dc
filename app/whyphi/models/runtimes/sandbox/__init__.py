"""Opens uploads in a confined process of their own, with limits on time and memory."""

import pickle

from whyphi.models.formats import UnreviewedTypes, library_needed
from whyphi.models.policy import ModelPolicy
from whyphi.models.runtimes.sandbox.process import run_worker
from whyphi.models.runtimes.worker.confinement import self_test
from whyphi.models.runtimes.worker.pool import require_code_allowed
from whyphi.schemas.errors import InvalidInput, Problem, from_problem, invalid_field
from whyphi.schemas.specs import ModelSpec
from whyphi.tables.table import Table


def inspect_upload(
    upload: bytes | None, spec: ModelSpec, background: Table, policy: ModelPolicy
) -> bytes:
    """Load and verify a model file, or `spec.remote`, and return it as a package.

    Blocks until that is done. Unless it needs workers, the package has been opened under `policy`,
    and has predicted on the background, which comes without its weight column.
    """
    if (upload is None) == (spec.remote is None):
        raise invalid_field("model", "Send either the part `model` or `remote` in the spec.")
    wanted = spec.remote and spec.remote.credential
    credentials = {name: each for name, each in policy.remote_credentials.items() if name == wanted}
    policy = policy.model_copy(update={"remote_credentials": credentials, "package_index": None})

    def check(upload: bytes | None, trust_all: bool = False) -> bytes:
        library = None if upload is None else library_needed(upload)
        # Pickles go only this way, made of our own objects. The upload stays bytes inside.
        request = pickle.dumps((upload, spec, background, policy, is_confined, trust_all))
        problem, package = run_worker(request, library, policy)
        if problem:
            raise from_problem(Problem.model_validate_json(problem))
        return package

    is_confined = policy.model_code != "unconfined" and self_test() is None
    try:
        return check(upload)
    except InvalidInput as error:
        if error.code != UnreviewedTypes.code:
            raise
    require_code_allowed(policy)
    # A process that has run the upload's code could return anything, so another one checks that.
    return check(check(upload, trust_all=True))
