"""The model package: one versioned file of JSON and plain arrays, checked whenever it is opened."""

from functools import partial
from typing import Any

import numpy as np

from whyphi.models import offsets
from whyphi.models.adapters import library_of, source_for
from whyphi.models.building import (
    black_box,
    build_model,
    hints_from,
    narrowed_signature,
    refusing,
    sample_of,
    verified_scorers,
)
from whyphi.models.fitted_dtypes import with_text_codes
from whyphi.models.formats import MANIFEST, NO_LIMIT_MB, read_archive, write_archive
from whyphi.models.model import BlackBox, Model, Scorer
from whyphi.models.package.contents import (
    Contents,
    LibraryFile,
    dump_library_file,
    from_members,
    is_portable,
    load_library_file,
    module_for,
    to_members,
)
from whyphi.models.package.examples import examples
from whyphi.models.package.manifest import (
    FORMAT,
    Manifest,
    changed_versions,
    describe,
    read_manifest,
)
from whyphi.models.package.structure import require
from whyphi.models.policy import ModelPolicy
from whyphi.models.source import quietly
from whyphi.models.verify.comparison import disagrees
from whyphi.schemas.base import Scale
from whyphi.schemas.errors import InvalidInput, ModelRefused
from whyphi.schemas.signature import Signature
from whyphi.schemas.specs import ModelFacts, RemoteSpec
from whyphi.shapley.arrays import Floats
from whyphi.tables.rows import Rows
from whyphi.tables.table import Table

__all__ = ["Manifest", "open_package", "pack", "pack_file", "pack_remote", "read_manifest"]

_FAILS = "The model fails on its own probe rows"


def pack(fitted: Any, background: Table, facts: ModelFacts = ModelFacts()) -> bytes:  # noqa: B008
    """Convert and verify a model where it was trained. The same inputs give the same bytes."""
    if library_of(fitted) == "function":
        raise ModelRefused(
            f"A {type(fitted).__name__} is not a model that a file can hold. Pass a fitted model, "
            "or serve this one yourself and register it as `remote`."
        )
    model = build_model(fitted, background, facts)
    file = None if _is_portable(model) else dump_library_file(fitted)
    data = _write(fitted, model, file, background)
    # The user's own types are trusted here. Whether the server trusts them is its own decision.
    own_types: tuple[str, ...] = ()
    if file is not None and file.format == "skops":
        own_types = module_for("skops").types_in(file.data)
    open_package(data, ModelPolicy(trusted_types=own_types, max_unpacked_mb=NO_LIMIT_MB))
    return data


def pack_file(
    file: LibraryFile, background: Table, facts: ModelFacts, policy: ModelPolicy
) -> bytes:
    """Loads a file that nobody has vouched for, so this belongs in the sandbox."""
    if file.format == "skops":
        with refusing("The skops file can't be loaded"):
            module_for("skops").check_version(file.data, policy)
    fitted = load_library_file(file, policy)
    if library_of(fitted) == "function":
        raise ModelRefused(f"The file holds a {type(fitted).__name__}, and not a fitted model.")
    model = build_model(fitted, background, facts)
    return _write(fitted, model, None if _is_portable(model) else file, background)


def pack_remote(
    spec: RemoteSpec, background: Table, facts: ModelFacts, policy: ModelPolicy
) -> bytes:
    """Holds the address and the server's answers on the probes, but no credential."""
    from whyphi.models.runtimes import remote
    from whyphi.models.runtimes.remote.connection import Rejected

    if facts.offset is not None:
        raise offsets.not_a_booster()
    fitted = remote.connect(spec, policy)
    hints = with_text_codes(
        hints_from(background, facts),
        partial(remote.signature, fitted),
        lambda draft, rows: remote.predict(fitted, draft, rows, draft.default_scale),
    )
    signature = remote.signature(fitted, hints)
    rows = sample_of(background, signature)
    remote.check(fitted, signature, rows)

    def truth(rows: Rows) -> Floats:
        """Unlike an outage, a rejection tells which rows the model doesn't take."""
        try:
            return remote.predict(fitted, signature, rows, signature.default_scale)
        except Rejected as error:
            raise ModelRefused(error.detail) from None

    signature = narrowed_signature(truth, signature, rows)
    probes, expected = examples({signature.default_scale: truth}, signature, background)
    return _to_bytes(fitted, signature, Contents({}, {}, spec, probes, expected))


def open_package(data: bytes, policy: ModelPolicy) -> Model:
    """Raises `ModelRefused` unless the model predicts here what it did where it was packed."""
    members = read_archive(data, policy.max_unpacked_mb)
    manifest = read_manifest(data)
    if manifest.format != FORMAT:
        raise ModelRefused(
            f"The package has format {manifest.format}, and this release of whyphi reads format "
            f"{FORMAT}. Upgrade whyphi here, or make the package with this release."
        )
    signature = manifest.signature
    with quietly():
        with refusing("The package is damaged, or from a later release of whyphi"):
            contents = from_members(members, signature)
        try:
            with refusing(_FAILS):
                scorers = _from_origin(contents, signature, policy) | contents.portable
                for scale in signature.units:
                    _reproduce(scorers[scale], scale, contents, signature)
        except ModelRefused as error:
            if not (changes := changed_versions(manifest.library_versions)):
                raise
            raise ModelRefused(f"{error.detail} {changes}") from error
    return Model(signature, {scale: scorers[scale] for scale in signature.units})


def _is_portable(model: Model) -> bool:
    return all(map(is_portable, model.scorers.values()))


def _write(fitted: Any, model: Model, origin: LibraryFile | None, background: Table) -> bytes:
    signature = model.signature
    through_library = _from_library(fitted, signature, dict.fromkeys(signature.units, ""))
    truths = {scale: scorer.predict for scale, scorer in through_library.items()}
    with quietly():
        probes, expected = examples(truths, signature, background)
    contents = Contents(
        portable={scale: each for scale, each in model.scorers.items() if is_portable(each)},
        reasons={
            scale: each.head.reason
            for scale, each in model.scorers.items()
            if isinstance(each.head, BlackBox)
        },
        origin=origin,
        probes=probes,
        expected=expected,
    )
    return _to_bytes(fitted, signature, contents)


def _to_bytes(fitted: Any, signature: Signature, contents: Contents) -> bytes:
    manifest = describe(fitted, signature, contents)
    return write_archive({MANIFEST: manifest.model_dump_json().encode(), **to_members(contents)})


def _from_origin(
    contents: Contents, signature: Signature, policy: ModelPolicy
) -> dict[Scale, Scorer]:
    if contents.origin is None:
        return {}
    if isinstance(contents.origin, RemoteSpec):
        from whyphi.models.runtimes import remote

        connected = remote.connect(contents.origin, policy)
        expected = contents.expected[signature.default_scale]
        return remote.scorers(connected, signature, contents.probes, expected)
    fitted = load_library_file(contents.origin, policy)
    scorers = _from_library(fitted, signature, contents.reasons)
    if signature.units.keys() - scorers.keys() - contents.portable.keys():
        # A closed form behind an encoder that has no portable form.
        return _converted(fitted, signature, contents.probes) | scorers
    return scorers


def _from_library(
    fitted: Any, signature: Signature, reasons: dict[Scale, str]
) -> dict[Scale, Scorer]:
    """A black box for each scale in `reasons`."""
    source = source_for(fitted)
    if signature.offset is not None and reasons:
        raw = black_box(source, fitted, offsets.signature_without(signature), "raw", reasons["raw"])
        return offsets.scorers_with(fitted, signature, raw)
    return {
        scale: black_box(source, fitted, signature, scale, reason)
        for scale, reason in reasons.items()
    }


def _converted(fitted: Any, signature: Signature, probes: Rows) -> dict[Scale, Scorer]:
    if signature.offset is None:
        return verified_scorers(source_for(fitted), fitted, signature, probes)
    own = _converted(
        fitted, offsets.signature_without(signature), offsets.rows_without(probes, signature)
    )
    return offsets.scorers_with(fitted, signature, own["raw"])


def _reproduce(scorer: Scorer, scale: Scale, contents: Contents, signature: Signature) -> None:
    try:
        expected, actual = contents.expected[scale], scorer.predict(contents.probes)
    except InvalidInput as error:  # the model took these rows once, so the fault isn't theirs
        raise ModelRefused(f"{_FAILS} ({error.detail.rstrip('.')}).") from error
    require(actual.shape == expected.shape, "its output has another shape")
    is_wrong = disagrees(actual, expected, signature)
    if is_wrong.any():
        raise ModelRefused(
            f"The model doesn't predict what it did when it was packed: on the scale `{scale}`, "
            f"{is_wrong.sum()} of {len(is_wrong)} probe rows differ, by up to "
            f"{np.abs(actual - expected).max():.3g}."
        )
