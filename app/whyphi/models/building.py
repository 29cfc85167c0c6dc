"""A fitted model and a background become a verified `Model`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from whyphi.models import engineering, offsets
from whyphi.models.adapters import function, library_of, source_for
from whyphi.models.containers import with_container
from whyphi.models.encoders import unchanged
from whyphi.models.fitted_dtypes import evident_dtypes, with_text_codes
from whyphi.models.fronts import scorers_with_front
from whyphi.models.model import BlackBox, Model, Scorer
from whyphi.models.source import Hints, NoFastPath, Source, quietly
from whyphi.models.verify.comparison import discrepancy, probes_for
from whyphi.models.verify.infinity import taking_infinity, with_checked_infinity
from whyphi.models.verify.input_checks import Predict, as_accepted
from whyphi.models.verify.probes import Prober, sample_size
from whyphi.schemas.base import Scale
from whyphi.schemas.errors import InvalidInput, ModelRefused, TooLarge, WhyphiError, invalid_field
from whyphi.schemas.signature import MAX_FEATURES, Offset, Signature
from whyphi.schemas.specs import ModelFacts
from whyphi.shapley.arrays import Floats
from whyphi.tables.parser import RowParser
from whyphi.tables.rows import Rows
from whyphi.tables.table import Table

# Far above rounding in any precision, and far below what randomness or a batch statistic does.
_REPEAT_TOLERANCE = 1e-3
_FAILS = "The model fails on the background's rows"


def build_model(
    fitted: Any,
    background: Table,
    facts: ModelFacts = ModelFacts(),  # noqa: B008
    *,
    may_cut: bool = True,
) -> Model:
    """Each scale gets its fast path if that reproduces the model, and else is a `BlackBox`.

    With `may_cut`, a model that has no portable form may get a fast path behind a `Front`.
    """
    if facts.explain_after is not None:
        return _build_in_halves(fitted, background, facts, facts.explain_after)
    if facts.offset is not None:
        return _build_with_offset(fitted, background, facts, facts.offset)
    hints = hints_from(background, facts)
    source: Source = source_for(fitted)
    is_function = source is function
    if is_function:
        fitted = function.wrap(fitted, hints)
    with quietly():
        if is_function or _has_own_steps(fitted):
            hints = with_text_codes(
                hints,
                partial(_read_signature, source, fitted),
                lambda draft, rows: source.predict(fitted, draft, rows, draft.default_scale),
            )
        signature = _read_signature(source, fitted, hints)
        _refuse_unused(facts, signature)
        rows = sample_of(background, signature)
        if is_function:
            with refusing(_FAILS):
                signature = function.with_outputs(fitted, signature, rows)
        truth = partial(source.predict, fitted, signature, scale=signature.default_scale)
        signature = narrowed_signature(truth, signature, rows)
        model = Model(signature, verified_scorers(source, fitted, signature, rows, may_cut))
        source.check(fitted, model, hints, rows)
        model = with_checked_infinity(model, partial(source.predict, fitted, signature), rows)
        # Thresholds behind a front say nothing about the raw columns' dtypes.
        whole = {scale: scorer.without_front() for scale, scorer in model.scorers.items()}
        dtypes = evident_dtypes(fitted, Model(signature, whole), hints, rows)
    if not dtypes:
        return model
    facts = facts.model_copy(update={"dtypes": facts.dtypes | dtypes})
    return build_model(fitted, background, facts, may_cut=may_cut)


def _has_own_steps(fitted: Any) -> bool:
    if library_of(fitted) != "scikit_learn":
        return False
    from whyphi.models.adapters.scikit_learn.structure import has_user_code

    return has_user_code(fitted)


def _read_signature(source: Source, fitted: Any, hints: Hints) -> Signature:
    with refusing(f"This {type(fitted).__name__} is not a fitted model that can be read"):
        # Until the model has been tried, every number may be infinite.
        return taking_infinity(with_container(source.signature(fitted, hints), fitted, hints))


def _build_in_halves(fitted: Any, background: Table, facts: ModelFacts, step: str) -> Model:
    """The model split after `step`, once the two halves together have reproduced the whole."""
    if facts.offset is not None:
        raise invalid_field("explain_after", "It can't be combined with `offset`. Leave one out.")
    split = engineering.split(fitted, step)
    own = build_model(fitted, background, facts.model_copy(update={"explain_after": None}))
    rows = sample_of(background, own.signature)
    table, names = split.table(own.signature, rows)
    rest = build_model(split.rest, table, ModelFacts(features=names, classes=facts.classes))
    added: dict[str, Any] = {"explain_after": step, "engineered": rest.signature.features}
    if rest.signature.precision == "float32":
        added["precision"] = "float32"
    signature = own.signature.model_copy(update=added)
    prober, transform = Prober(signature.features, rows), split.transform(signature)

    def difference(model: Model) -> str | None:
        probes = probes_for(model.scorers[signature.default_scale], prober)
        found = (
            discrepancy(
                scorer, engineering.truth(fitted, signature, scale), signature, prober, probes
            )
            for scale, scorer in model.scorers.items()
        )
        return next(filter(None, found), None)

    with quietly(), refusing(f"The model can't be split after {step!r}"):
        transform(rows)
        with suppress(NoFastPath):
            model = engineering.join(signature, split.steps(signature), rest)
            if difference(model) is None:
                return model
        model = engineering.join(signature, transform, rest)
        if reason := difference(model):
            raise ModelRefused(f"Split after {step!r}, the model is not the same. {reason}")
    return model


def _build_with_offset(fitted: Any, background: Table, facts: ModelFacts, offset: Offset) -> Model:
    offsets.final_booster(fitted)
    inputs, facts, place = background, facts.model_copy(update={"offset": None}), 0
    if not _takes_column(fitted, hints_from(background, facts), offset.feature):
        inputs, facts, place = offsets.without_column(background, facts, offset.feature)
    own = build_model(fitted, inputs, facts)
    if inputs.columns not in (None, tuple(feature.name for feature in own.signature.features)):
        place = len(own.signature.features)  # the background's order is not the model's
    signature = offsets.signature_with(own.signature, offset, place)
    scorers = offsets.scorers_with(fitted, signature, own.scorers["raw"])
    rows = sample_of(background, signature)
    check_answers(scorers["raw"].predict, signature, rows)
    return Model(signature, scorers)


def _takes_column(fitted: Any, hints: Hints, name: str) -> bool:
    """Whether the model itself takes this column, which the background must have either way."""
    hints = hints._replace(facts=hints.facts.model_copy(update={"dtypes": {}}))
    try:
        with quietly():
            features = _read_signature(source_for(fitted), fitted, hints).features
    except InvalidInput as error:
        if all(each.field != "features" for each in error.errors):
            raise
        return False  # there is a column too many, or a fault that shows again without it
    is_taken = any(feature.name == name for feature in features)
    if not is_taken and hints.columns is None and hints.n_columns == len(features):
        raise invalid_field(
            "offset.feature", f"Add {name!r} to the background, as its last column."
        )
    return is_taken


def hints_from(background: Table, facts: ModelFacts) -> Hints:
    if not len(background) or not background.n_columns:
        raise invalid_field("background", "It is empty. Send at least one row.")
    texts = background.text_columns()
    dtypes = [background.dtype_at(place) for place in range(background.n_columns)]
    return Hints(facts, background.columns, background.n_columns, texts, background, dtypes)


def sample_of(background: Table, signature: Signature) -> Rows:
    """The background's rows, or enough of a huge one's to check a model on."""
    if len(signature.features) > MAX_FEATURES:
        raise TooLarge(
            f"The model takes {len(signature.features):,} features; the limit is {MAX_FEATURES:,}."
        )
    rows = RowParser(signature.features).parse_whole(background)
    if background.columns is None and len(rows.values):
        _refuse_header(signature, rows.values[0])
    size = sample_size(len(signature.features))
    if len(rows.values) <= size:
        return rows
    chosen = np.random.default_rng(0).choice(len(rows.values), size, replace=False)
    return Rows(rows.values[np.sort(chosen)], rows.unseen)


def narrowed_signature(truth: Predict, signature: Signature, rows: Rows) -> Signature:
    """The signature, narrowed to the inputs that the model really takes."""
    features = as_accepted(truth, Prober(signature.features, rows))
    signature = signature.model_copy(update={"features": features})
    _refuse_unaccepted(signature, rows)
    check_answers(truth, signature, rows)
    return signature


def verified_scorers(
    source: Source, fitted: Any, signature: Signature, rows: Rows, may_cut: bool = True
) -> dict[Scale, Scorer]:
    absence = "The model has no closed form on this scale."
    try:
        fast_paths = source.convert(fitted, signature)
    except NoFastPath as error:
        fast_paths, absence = {}, str(error)
    except (WhyphiError, MemoryError):
        raise
    except Exception as error:  # such as a later library's attributes; its `predict` still serves
        fast_paths, absence = {}, f"The model could not be converted ({_cause(error)})."
    if not fast_paths and may_cut:
        fast_paths = _behind_front(source, fitted, signature, rows)
    prober = Prober(signature.features, rows)
    probes = {}
    scorers = {}
    for scale in signature.units:
        scorer, reason = fast_paths.get(scale), None
        if scorer is not None:
            whole = scorer.without_front()  # its head was probed when the rest was built
            if id(scorer.head) not in probes:
                probes[id(scorer.head)] = probes_for(whole, prober)
            truth = partial(source.predict, fitted, signature, scale=scale)
            reason = discrepancy(whole, truth, signature, prober, probes[id(scorer.head)])
        if scorer is None or reason is not None:
            scorer = black_box(source, fitted, signature, scale, reason or absence)
        scorers[scale] = scorer
    return scorers


def _behind_front(
    source: Any, fitted: Any, signature: Signature, rows: Rows
) -> dict[Scale, Scorer]:
    """Unverified fast paths from the first cut that gives any, if the adapter can cut models."""
    build_rest = partial(build_model, may_cut=False)
    # Whatever fails here, in a step or in a library, the model's own `predict` still serves.
    with suppress(Exception):
        for cut in source.cuts(fitted, signature) if hasattr(source, "cuts") else ():
            with suppress(Exception):
                return scorers_with_front(fitted, signature, cut, rows, build_rest)
    return {}


def black_box(
    source: Source, fitted: Any, signature: Signature, scale: Scale, reason: str
) -> Scorer:
    predict = partial(source.predict, fitted, signature, scale=scale)
    return Scorer(unchanged(len(signature.features)), BlackBox(predict, reason))


def black_boxes(
    fitted: Any, signature: Signature, reasons: dict[Scale, str]
) -> dict[Scale, Scorer]:
    """A black box for each scale in `reasons`, with the signature's offset if it has one."""
    source = source_for(fitted)
    if signature.offset is not None and reasons:
        raw = black_box(source, fitted, offsets.signature_without(signature), "raw", reasons["raw"])
        return offsets.scorers_with(fitted, signature, raw)
    return {
        scale: black_box(source, fitted, signature, scale, reason)
        for scale, reason in reasons.items()
    }


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """Whatever a library raises on a user's model becomes `ModelRefused`, with `what` before it."""
    try:
        yield
    except (WhyphiError, MemoryError):
        raise
    except Exception as error:
        raise ModelRefused(f"{what} ({_cause(error)}).") from error


def _cause(error: Exception) -> str:
    message = str(error).partition("Stack trace:")[0].strip().rstrip(".")[:500]
    return f"{type(error).__name__}: {message}"


def _refuse_unused(facts: ModelFacts, signature: Signature) -> None:
    if facts.missing is not None and signature.missing is None:
        raise invalid_field("missing", "This is only for an XGBoost model outside a pipeline.")
    if facts.classes and not signature.targets:
        raise invalid_field("classes", "The model is a regressor, so it has no classes.")


def _refuse_header(signature: Signature, first_row: Floats) -> None:
    """In a CSV file, names such as 0.5 and 1.5 pass for a row."""
    try:
        names = [float(feature.name) for feature in signature.features]
    except ValueError:
        return
    if names == first_row.tolist():
        raise invalid_field(
            "background",
            "Its first row is the model's feature names, which are numbers and were read as data. "
            "Remove that row, or save the table as Parquet.",
        )


def _refuse_unaccepted(signature: Signature, rows: Rows) -> None:
    for feature, values in zip(signature.features, rows.values.T, strict=True):
        if not feature.accepts_missing and np.isnan(values).any():
            message = "The background has missing values here, which the model doesn't take."
            raise invalid_field(feature.name, message, code="missing_value")
        if feature.type == "category" and not feature.accepts_unknown and (values < 0).any():
            label = rows.cell(feature, values[values < 0][0])
            message = f"The background has the category {label!r}, which the model doesn't take."
            raise invalid_field(feature.name, message, code="unknown_category")


def check_on_background(model: Model, background: Table) -> None:
    signature = model.signature
    predict = model.scorers[signature.default_scale].predict
    check_answers(predict, signature, sample_of(background, signature))


def check_answers(truth: Predict, signature: Signature, rows: Rows) -> None:
    """A game needs one finite output for each row, whichever rows it is asked with."""
    with refusing(_FAILS):
        outputs = truth(rows)
        some = np.arange(len(outputs))[::-2][:64]
        if signature.units.get("raw") == "decision function":
            # Some outlier detectors rank a batch among their training rows. A small one hides that.
            some = np.resize(some, 1024)
        again = truth(Rows(rows.values[some], rows.unseen))
    shape = (len(rows.values), signature.n_outputs)
    if outputs.shape != shape:
        raise ModelRefused(f"The model's output has shape {outputs.shape}, and not {shape}.")
    if not np.isfinite(outputs).all():
        raise ModelRefused("The model gives NaN or infinity for some of the background's rows.")
    if np.abs(again - outputs[some]).max() > _REPEAT_TOLERANCE * np.abs(outputs).max() + 1e-12:
        raise ModelRefused(
            "The model answers the same row differently from one call to the next, so it has no "
            "Shapley values. Turn off its randomness (such as dropout) and any statistic that it "
            "takes over a batch."
        )
