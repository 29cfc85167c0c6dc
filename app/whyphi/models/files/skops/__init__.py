"""skops files: scikit-learn's objects as JSON and arrays, loaded only if each type is trusted."""

import json
from typing import Any

import sklearn
import skops.io
from skops.io.exceptions import UntrustedTypesFoundException

from whyphi.models.files.archive import NO_LIMIT_MB, read_archive, write_archive
from whyphi.models.files.formats import REGISTER, SKOPS_SCHEMA
from whyphi.models.files.skops.contents import make_safe
from whyphi.models.files.skops.saving import renumbered, saveable
from whyphi.models.files.skops.trust import nodes_in, trusted_in
from whyphi.models.policy import ModelPolicy
from whyphi.schemas.errors import ModelRefused


def load(data: bytes, policy: ModelPolicy) -> Any:
    members = read_archive(data, policy.max_unpacked_mb)
    trusted = trusted_in(json.loads(members[SKOPS_SCHEMA]), policy.trusted_types)
    # skops reads an archive without limits, so it gets one that is known to be within them.
    data = write_archive(members, compress=False)
    try:
        fitted = skops.io.loads(data, trusted=sorted(trusted))
    except UntrustedTypesFoundException:
        untrusted = sorted(set(types_in(data)) - trusted)
        raise ModelRefused(
            f"The model holds types that the server doesn't trust: {', '.join(untrusted[:10])}. "
            "The operator can list them in WHYPHI_TRUSTED_TYPES, if the server can import them. "
            f"If they play no part in predicting, run {REGISTER}, which sends most models as "
            "plain arrays."
        ) from None
    make_safe(fitted)
    return fitted


def dump(fitted: Any) -> bytes:
    members = read_archive(skops.io.dumps(saveable(fitted)), NO_LIMIT_MB)
    return write_archive(renumbered(members), compress=False)


def types_in(data: bytes) -> tuple[str, ...]:
    """Those that skops doesn't trust by itself."""
    return tuple(skops.io.get_untrusted_types(data=data))


def check_version(data: bytes, policy: ModelPolicy) -> None:
    """Across minor versions a model can load without an error, and then predict something else."""
    schema = json.loads(read_archive(data, policy.max_unpacked_mb)[SKOPS_SCHEMA])
    for node in nodes_in(schema):
        if node["__loader__"] == "DictNode" and "_sklearn_version" in node["content"]:
            theirs = str(json.loads(node["content"]["_sklearn_version"]["content"]))
            if theirs.split(".")[:2] != sklearn.__version__.split(".")[:2]:
                raise ModelRefused(
                    f"The file was saved by scikit-learn {theirs[:20]} and the server has "
                    f"{sklearn.__version__}, where it could predict something else unnoticed. "
                    f"Run {REGISTER} where the model was trained: that sends its own predictions "
                    "along, as a check."
                )
