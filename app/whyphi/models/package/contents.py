"""What a package holds besides its manifest, and how that is laid out, saved and loaded."""

import sys
from collections.abc import Mapping
from importlib import import_module
from types import ModuleType
from typing import Annotated, Any, NamedTuple, cast, get_args

from pydantic import Field

from whyphi.models.adapters import library_of
from whyphi.models.building import refusing
from whyphi.models.cuts import Intake
from whyphi.models.encoders import Steps
from whyphi.models.formats import LibraryFormat, UnreviewedTypes, member_for
from whyphi.models.links import Link
from whyphi.models.model import BlackBox, Front, Scorer
from whyphi.models.package import portable
from whyphi.models.package.structure import check_encoder, check_scorer, require
from whyphi.models.policy import ModelPolicy
from whyphi.schemas.base import Label, Request, Scale
from whyphi.schemas.errors import ModelRefused
from whyphi.schemas.signature import Feature, Signature
from whyphi.schemas.specs import RemoteSpec
from whyphi.shapley.arrays import Flags, Floats
from whyphi.tables.rows import Rows

_LAYOUT = "model.json"
_REST = "rest.whyphi"


class LibraryFile(NamedTuple):
    format: LibraryFormat
    data: bytes


class Contents(NamedTuple):
    """A scale that is in none of the dicts of scales is converted from `origin` on loading."""

    portable: dict[Scale, Scorer]
    reasons: dict[Scale, str]  # why each black-box scale is one
    origin: LibraryFile | RemoteSpec | None  # what computes the scales that are not portable
    probes: Rows
    expected: dict[Scale, Floats]  # the model's own (probes, targets) predictions
    fronted: dict[Scale, Scorer] = {}  # these share one `Front`, whose code is in a pickle
    rest: bytes | None = None  # with `explain_after`, the package of the steps that follow it
    first_steps: Steps | None = None  # and those up to it, unless `origin` computes them


class _StoredScorer(Request):
    """Positions in the layout's lists, so that what scales share is stored once."""

    encoder: int = Field(ge=0)
    head: int = Field(ge=0)
    link: Any


class _StoredIntake(Request):
    columns: tuple[Feature, ...]
    encoder: Any


class _StoredFront(Request):
    """A front, less its code, and the heads that read it."""

    intake: _StoredIntake
    reads: Any
    is_known: bool
    heads: list[Any]
    head_of: dict[Scale, Annotated[int, Field(ge=0)]]
    links: dict[Scale, Any]


class _Layout(Request):
    encoders: list[Any]
    heads: list[Any]
    portable: dict[Scale, _StoredScorer]
    reasons: dict[Scale, str]
    origin: LibraryFormat | RemoteSpec | None
    probes: Any
    unseen: tuple[Label, ...]
    expected: dict[Scale, Any]
    first_steps: Any = None
    front: _StoredFront | None = None  # only in format 2


def is_portable(scorer: Scorer) -> bool:
    return not isinstance(scorer.head, BlackBox) and isinstance(scorer.encoder, Steps)


def has_storable_front(scorer: Scorer) -> bool:
    return isinstance(scorer.encoder, Front) and isinstance(scorer.encoder.intake.encoder, Steps)


def dump_intake(intake: Intake, members: dict[str, bytes]) -> dict[str, Any]:
    """Return the intake as JSON data, and add its arrays to `members`."""
    return _StoredIntake(
        columns=intake.columns,
        encoder=portable.dump(intake.encoder, Steps, members),
    ).model_dump(mode="json")


def load_intake(stored: Any, members: Mapping[str, bytes]) -> Intake:
    stored = _StoredIntake.model_validate(stored)
    return Intake(stored.columns, portable.load(stored.encoder, Steps, members))


def _dump_front(fronted: dict[Scale, Scorer], members: dict[str, bytes]) -> _StoredFront | None:
    if not fronted:
        return None
    front = next(iter(fronted.values())).encoder
    heads = {id(scorer.head): scorer.head for scorer in fronted.values()}
    assert isinstance(front, Front)
    return _StoredFront(
        intake=dump_intake(front.intake, members),
        reads=portable.dump(front.reads, Flags, members),
        is_known=front.is_known,
        heads=[portable.dump(each, portable.PortableHead, members) for each in heads.values()],
        head_of={scale: list(heads).index(id(each.head)) for scale, each in fronted.items()},
        links={scale: portable.dump(each.link, Link, members) for scale, each in fronted.items()},
    )


def _load_front(stored: _StoredFront | None, members: Mapping[str, bytes]) -> dict[Scale, Scorer]:
    """Scorers whose front can't be called until it has workers."""
    if stored is None:
        return {}
    reads = portable.load(stored.reads, Flags, members)
    front = Front(_needs_workers, load_intake(stored.intake, members), reads, stored.is_known)
    heads = [portable.load(each, portable.PortableHead, members) for each in stored.heads]
    return {
        scale: Scorer(front, heads[stored.head_of[scale]], portable.load(link, Link, members))
        for scale, link in stored.links.items()
    }


def _needs_workers(rows: Rows) -> Floats:
    raise UnreviewedTypes("The model's first steps are its owner's code.")


def to_members(contents: Contents) -> dict[str, bytes]:
    members: dict[str, bytes] = {}
    encoders = {id(scorer.encoder): scorer.encoder for scorer in contents.portable.values()}
    heads = {id(scorer.head): scorer.head for scorer in contents.portable.values()}
    origin = contents.origin
    layout = _Layout(
        encoders=[portable.dump(each, Steps, members) for each in encoders.values()],
        heads=[portable.dump(each, portable.PortableHead, members) for each in heads.values()],
        portable={
            scale: _StoredScorer(
                encoder=list(encoders).index(id(scorer.encoder)),
                head=list(heads).index(id(scorer.head)),
                link=portable.dump(scorer.link, Link, members),
            )
            for scale, scorer in contents.portable.items()
        },
        reasons=contents.reasons,
        origin=origin.format if isinstance(origin, LibraryFile) else origin,
        probes=portable.dump(contents.probes.values, Floats, members),
        unseen=contents.probes.unseen,
        expected={
            scale: portable.dump(outputs, Floats, members)
            for scale, outputs in contents.expected.items()
        },
        front=_dump_front(contents.fronted, members),
    )
    if contents.rest is not None:
        steps = contents.first_steps
        stored = None if steps is None else portable.dump(steps, Steps, members)
        layout = layout.model_copy(update={"first_steps": stored})
        members[_REST] = contents.rest
    if isinstance(origin, LibraryFile):
        members[member_for(origin.format)] = origin.data
    # An earlier release refuses these keys.
    absent = {key for key in ("front", "first_steps") if getattr(layout, key) is None}
    return {_LAYOUT: layout.model_dump_json(exclude=absent).encode(), **members}


def from_members(members: Mapping[str, bytes], signature: Signature) -> Contents:
    """Contents that are safe to run. Raises `ValueError`, `TypeError` or `LookupError` if not."""
    layout = _Layout.model_validate_json(members[_LAYOUT])
    encoders = [portable.load(each, Steps, members) for each in layout.encoders]
    heads = [portable.load(each, portable.PortableHead, members) for each in layout.heads]
    origin = layout.origin
    contents = Contents(
        portable={
            scale: Scorer(
                encoders[each.encoder], heads[each.head], portable.load(each.link, Link, members)
            )
            for scale, each in layout.portable.items()
        },
        reasons=layout.reasons,
        origin=LibraryFile(origin, members[member_for(origin)])
        if isinstance(origin, str)
        else origin,
        probes=Rows(portable.load(layout.probes, Floats, members), layout.unseen),
        expected={
            scale: portable.load(each, Floats, members) for scale, each in layout.expected.items()
        },
        fronted=_load_front(layout.front, members),
        rest=None if signature.explain_after is None else members[_REST],
        first_steps=layout.first_steps and portable.load(layout.first_steps, Steps, members),
    )
    _check(contents, signature)
    return contents


def _check(contents: Contents, signature: Signature) -> None:
    names = [feature.name for feature in signature.features]
    require(names and len(set(names)) == len(names), "its features are absent or repeated")
    require(len(set(signature.targets)) == len(signature.targets), "its classes are repeated")
    scales, probes = signature.units.keys(), contents.probes.values
    require(scales and contents.expected.keys() == scales, "its scales lack predictions")
    require((contents.rest is None) == (not signature.engineered), "its halves don't agree")
    if (steps := contents.first_steps) is not None:
        require(len(steps.sources) == len(signature.engineered), "its first steps don't fit")
        check_encoder(steps, signature, contents.probes)
    require(contents.origin or steps or contents.portable.keys() == scales, "a scale has no model")
    require(probes.shape[1:] == (len(names),) and len(probes), "its probes have the wrong shape")
    shape = (len(probes), signature.n_outputs)
    require(
        all(outputs.shape == shape for outputs in contents.expected.values()),
        "its predictions have the wrong shape",
    )
    for scorer in contents.fronted.values():
        reads = cast(Front, scorer.encoder).reads
        require(reads.shape[1:] == (len(names),), "its front reads other features than it has")
    for scorer in (*contents.portable.values(), *contents.fronted.values()):
        check_scorer(scorer, signature, contents.probes)


def is_remote(members: Mapping[str, bytes]) -> bool:
    return isinstance(_Layout.model_validate_json(members[_LAYOUT]).origin, RemoteSpec)


def module_for(format: LibraryFormat) -> ModuleType:
    """The module that reads a format. Importing it imports its library."""
    parent = "package" if format == "skops" else "adapters"
    try:
        return import_module(f"whyphi.models.{parent}.{format}")
    except (ImportError, OSError, ValueError) as error:  # the last is XGBoost's
        if "libomp" in str(error) and sys.platform == "darwin":
            raise ModelRefused(
                f"The model needs {format}, which needs OpenMP. Run `brew install libomp`."
            ) from error
        raise ModelRefused(
            f"The model needs {format}, which can't be imported here ({error}). Install it with "
            f"`pip install 'whyphi[{format}]'`, or run `whyphi register` on the model where it is "
            "installed: most models then need no library on the server."
        ) from error


def load_library_file(file: LibraryFile, policy: ModelPolicy, *, trust_all: bool = False) -> Any:
    if file.format == "pickle":
        raise UnreviewedTypes("The model is a pickle.")
    module = module_for(file.format)
    with refusing(f"The {file.format} file can't be loaded"):
        if file.format == "skops":
            return module.load(file.data, policy.max_unpacked_mb, trust_all=trust_all)
        return module.load(file.data)


def dump_library_file(fitted: Any) -> LibraryFile:
    """Save a fitted model in its library's own format.

    Raises `UnreviewedTypes` if the model's library has no file that is free of code.
    """
    library = library_of(fitted)
    format = cast(LibraryFormat, "skops" if library == "scikit_learn" else library)
    if format not in get_args(LibraryFormat):
        raise UnreviewedTypes("Only a pickle can hold this model.")
    with refusing(f"The model can't be saved as a {format} file"):
        return LibraryFile(format, module_for(format).dump(fitted))
