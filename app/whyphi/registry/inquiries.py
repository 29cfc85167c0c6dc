"""A request's options and inline background, put to an engine."""

from hashlib import sha256

from whyphi.explain.answers import Inquiry
from whyphi.explain.background import Background, build_background
from whyphi.explain.engine import Engine, Options
from whyphi.schemas.explanations import BackgroundLabel, InlineBackground, Question
from whyphi.schemas.registry import VersionFacts
from whyphi.schemas.specs import ReasonCatalogue
from whyphi.tables.table import as_table


def inquiry_for(engine: Engine, question: Question, catalogue: ReasonCatalogue | None) -> Inquiry:
    target = question.target
    if target is None and catalogue is not None:
        target = catalogue.adverse_class
    options = Options(
        question.explainer,
        question.scale,
        target,
        question.max_evaluations,
        question.tolerance,
        question.seed,
    )
    return Inquiry(engine, engine.plan(options), question.reasons, catalogue)


def inline_background(
    version: VersionFacts, inline: InlineBackground
) -> tuple[Background, BackgroundLabel]:
    background = build_background(
        as_table(inline.rows, version.features), version.features, weights=inline.weights
    )
    return background, BackgroundLabel(
        name=None,
        description=inline.description,
        rows=len(background.weights),
        summary=None,
        sha256=sha256(background.to_bytes()).hexdigest(),
    )
