"""The model package: a model in one versioned file, which is checked whenever it is opened."""

from typing import Any, cast

import numpy as np

from whyphi.models import engineering, offsets
from whyphi.models.adapters import function, library_of, source_for
from whyphi.models.building import (
    black_boxes,
    build_model,
    hints_from,
    narrowed_signature,
    refusing,
    sample_of,
    verified_scorers,
)
from whyphi.models.engineering import FirstHalf
from whyphi.models.formats import (
    MANIFEST,
    NO_LIMIT_MB,
    UnreviewedTypes,
    read_archive,
    write_archive,
)
from whyphi.models.model import BlackBox, Engineering, Model, Scorer
from whyphi.models.package.code import dump_code, worker_scorers, worker_transform
from whyphi.models.package.contents import (
    Contents,
    LibraryFile,
    dump_library_file,
    from_members,
    has_storable_front,
    is_portable,
    is_remote,
    load_library_file,
    module_for,
    to_members,
)
from whyphi.models.package.examples import examples
from whyphi.models.package.manifest import (
    CODE_FORMAT,
    PLAIN_FORMAT,
    Manifest,
    changed_versions,
    describe,
    read_manifest,
)
from whyphi.models.package.structure import require
from whyphi.models.policy import ModelPolicy
from whyphi.models.runtimes.worker.requirements import Requirements
from whyphi.models.source import quietly
from whyphi.models.verify.comparison import disagrees
from whyphi.schemas.base import Scale
from whyphi.schemas.errors import InvalidInput, ModelRefused, RemoteFailure
from whyphi.schemas.signature import Signature
from whyphi.schemas.specs import ModelFacts, RemoteSpec
from whyphi.shapley.arrays import Floats
from whyphi.tables.rows import Rows
from whyphi.tables.table import Table

__all__ = [
    "Manifest",
    "open_package",
    "open_without_code",
    "pack",
    "pack_file",
    "pack_remote",
    "read_manifest",
]

_FAILS = "The model fails on its own probe rows"


def pack(fitted: Any, background: Table, facts: ModelFacts = ModelFacts()) -> bytes:  # noqa: B008
    """Convert and verify a model where it was trained.

    It is stored as arrays if it can be, or else as its library's file, or else as a pickle. But
    for a pickle, the same inputs give the same bytes.
    """
    model = build_model(fitted, background, facts)
    if library_of(fitted) == "function":
        fitted = function.wrap(fitted, hints_from(background, facts))
    return _save(fitted, model, background)


def _save(fitted: Any, model: Model, background: Table) -> bytes:
    contents = _contents(fitted, model, background)
    needs_no_file = _needs_no_file(contents)
    try:
        origin = None if needs_no_file else dump_library_file(fitted)
        data = _to_bytes(fitted, model.signature, contents._replace(origin=origin))
        if open_without_code(data, ModelPolicy(max_unpacked_mb=NO_LIMIT_MB)) is not None:
            return data
    except ModelRefused:
        if needs_no_file:
            raise
    fronted = {scale: each for scale, each in model.scorers.items() if has_storable_front(each)}
    file, requirements = dump_code(fitted, model.signature, fronted)
    contents = contents._replace(origin=file, fronted=fronted)
    return _to_bytes(fitted, model.signature, contents, requirements)


def pack_file(
    file: LibraryFile,
    background: Table,
    facts: ModelFacts,
    policy: ModelPolicy,
    *,
    trust_all: bool = False,
) -> bytes:
    """Loads a file that nobody has vouched for, so this belongs in the sandbox."""
    if file.format == "skops":
        with refusing("The skops file can't be loaded"):
            module_for("skops").check_version(file.data, policy.max_unpacked_mb)
    elif file.format == "xgboost":
        module_for("xgboost").check_version(file.data)
    fitted = load_library_file(file, policy, trust_all=trust_all)
    if library_of(fitted) == "function":
        raise ModelRefused(f"The file holds a {type(fitted).__name__}, and not a fitted model.")
    if trust_all:
        return pack(fitted, background, facts)
    model = build_model(fitted, background, facts)
    contents = _contents(fitted, model, background)
    origin = None if _needs_no_file(contents) else file
    return _to_bytes(fitted, model.signature, contents._replace(origin=origin))


def pack_remote(
    spec: RemoteSpec, background: Table, facts: ModelFacts, policy: ModelPolicy
) -> bytes:
    """Holds the address and the server's answers on the probes, but no credential."""
    from whyphi.models.runtimes import remote
    from whyphi.models.runtimes.remote.connection import Rejected

    if facts.offset is not None:
        raise offsets.not_a_booster()
    hints = hints_from(background, facts)
    fitted, signature, rows = remote.examine(remote.connect(spec, policy), background, hints)

    def truth(rows: Rows) -> Floats:
        """Call the model. A rejection becomes `ModelRefused`, while an outage stays an outage."""
        try:
            return remote.predict(fitted, signature, rows)
        except Rejected as error:
            raise ModelRefused(error.detail) from None

    signature = narrowed_signature(truth, signature, rows)
    probes, expected = examples({signature.default_scale: truth}, signature, background)
    return _to_bytes(fitted, signature, Contents({}, {}, fitted.spec, probes, expected))


def open_package(data: bytes, policy: ModelPolicy) -> Model:
    """Load the model in a package, and check it against the package's probes.

    Raises `ModelRefused` unless the model predicts here what it did where it was packed.
    """
    manifest, contents = _read(data, policy)
    rest = None if contents.rest is None else open_package(contents.rest, policy)
    if (model := _open_here(manifest, contents, policy, rest)) is not None:
        return model
    assert isinstance(contents.origin, LibraryFile)
    signature = manifest.signature
    file, requirements = contents.origin, manifest.requirements
    try:
        if rest is None:
            scorers = worker_scorers(file, requirements, contents, signature, policy)
            model = _checked(scorers, contents, signature)
        else:
            front = worker_transform(file, requirements, signature, policy)
            model = _joined(front, rest, contents, signature)
        return model._replace(has_workers=True)
    except RemoteFailure as error:
        raise ModelRefused(error.detail) from error


def open_without_code(data: bytes, policy: ModelPolicy) -> Model | None:
    """As `open_package`, but None if all that is left to check needs workers."""
    (manifest, contents), rest = _read(data, policy), None
    if contents.rest is not None and (rest := open_without_code(contents.rest, policy)) is None:
        return None
    return _open_here(manifest, contents, policy, rest)


def _read(data: bytes, policy: ModelPolicy) -> tuple[Manifest, Contents]:
    members = read_archive(data, policy.max_unpacked_mb)
    manifest = read_manifest(data)
    if manifest.format not in (PLAIN_FORMAT, CODE_FORMAT):
        raise ModelRefused(
            f"The package has format {manifest.format}, and this release of whyphi reads up to "
            f"format {CODE_FORMAT}. Upgrade whyphi here, or make the package with this release."
        )
    with quietly(), refusing("The package is damaged, or from a later release of whyphi"):
        contents = from_members(members, manifest.signature)
        if contents.rest is not None:
            whole, rest = manifest.signature, read_manifest(contents.rest).signature
            require(
                (rest.features, rest.targets, rest.units.keys(), rest.explain_after)
                == (whole.engineered, whole.targets, whole.units.keys(), None)
                and not is_remote(read_archive(contents.rest, policy.max_unpacked_mb)),
                "its halves don't agree",
            )
        return manifest, contents


def _open_here(
    manifest: Manifest, contents: Contents, policy: ModelPolicy, rest: Model | None
) -> Model | None:
    """`rest` is the second half of a model with `explain_after`."""
    signature, requirements = manifest.signature, manifest.requirements
    try:
        with quietly(), refusing(_FAILS):
            if rest is not None:
                return _joined(_first_half(contents, signature, policy), rest, contents, signature)
            return _checked(_from_origin(contents, signature, policy), contents, signature)
    except UnreviewedTypes:
        return None
    except ModelRefused as error:
        # A skops file that fails with this process's libraries may work with its owner's.
        is_skops = isinstance(contents.origin, LibraryFile) and contents.origin.format == "skops"
        if is_skops and requirements is not None and not requirements.are_met_here():
            return None
        if not (changes := changed_versions(manifest.library_versions)):
            raise
        raise ModelRefused(f"{error.detail} {changes}") from error


def _first_half(contents: Contents, signature: Signature, policy: ModelPolicy) -> FirstHalf:
    if contents.first_steps is not None:
        return contents.first_steps
    fitted = load_library_file(cast(LibraryFile, contents.origin), policy)
    return engineering.split(fitted, cast(str, signature.explain_after)).transform(signature)


def _joined(front: FirstHalf, rest: Model, contents: Contents, signature: Signature) -> Model:
    model = engineering.join(signature, front, rest)
    _checked(model.scorers, contents._replace(portable={}), signature)
    return model


def _checked(scorers: dict[Scale, Scorer], contents: Contents, signature: Signature) -> Model:
    """The model of these scorers and the portable ones, once they have reproduced the probes."""
    scorers = scorers | contents.portable
    with quietly(), refusing(_FAILS):
        for scale in signature.units:
            _reproduce(scorers[scale], scale, contents, signature)
    return Model(signature, {scale: scorers[scale] for scale in signature.units})


def _needs_no_file(contents: Contents) -> bool:
    return contents.first_steps is not None or contents.portable.keys() == contents.expected.keys()


def _contents_in_halves(
    fitted: Any, model: Model, halves: Engineering, background: Table
) -> Contents:
    """The second half is a package of its own. The probes are those of the whole."""
    signature = model.signature
    split = engineering.split(fitted, cast(str, signature.explain_after))
    truths = {scale: engineering.truth(fitted, signature, scale) for scale in signature.units}
    with quietly():
        probes, expected = examples(truths, signature, background)
    table, _ = split.table(signature, sample_of(background, signature))
    rest = _save(split.rest, halves.rest, table)
    return Contents({}, {}, None, probes, expected, rest=rest, first_steps=halves.steps)


def _contents(fitted: Any, model: Model, background: Table) -> Contents:
    """All but the origin."""
    if model.engineering is not None:
        return _contents_in_halves(fitted, model, model.engineering, background)
    signature = model.signature
    through_library = black_boxes(fitted, signature, dict.fromkeys(signature.units, ""))
    truths = {scale: scorer.predict for scale, scorer in through_library.items()}
    with quietly():
        probes, expected = examples(truths, signature, background)
    return Contents(
        portable={scale: each for scale, each in model.scorers.items() if is_portable(each)},
        reasons={
            scale: each.head.reason
            for scale, each in model.scorers.items()
            if isinstance(each.head, BlackBox)
        },
        origin=None,
        probes=probes,
        expected=expected,
    )


def _to_bytes(
    fitted: Any, signature: Signature, contents: Contents, requirements: Requirements | None = None
) -> bytes:
    manifest = describe(fitted, signature, contents, requirements)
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
    scorers = black_boxes(fitted, signature, contents.reasons)
    if signature.units.keys() - scorers.keys() - contents.portable.keys():
        # A closed form behind an encoder that has no portable form.
        return _converted(fitted, signature, contents.probes) | scorers
    return scorers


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
