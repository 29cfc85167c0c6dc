"""A question, matched with the version, background and engine that will answer it."""

import time
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import orjson

from whyphi.audit import search
from whyphi.audit.issuing import Heading, heading_for
from whyphi.explain.answers import Answer, Inquiry
from whyphi.explain.engine import Engine
from whyphi.jobs.briefs import Brief
from whyphi.jobs.limits import fits_inline
from whyphi.models.model import BlackBox
from whyphi.registry.cache import Loaded
from whyphi.registry.inquiries import inline_background, inquiry_for
from whyphi.registry.reading import find_background, find_live_version
from whyphi.schemas.errors import NotFound, WhyphiError, invalid_field
from whyphi.schemas.explanations import (
    BackgroundLabel,
    ExpectedPrediction,
    InlineBackground,
    Question,
)
from whyphi.schemas.keys import Caller
from whyphi.schemas.registry import ModelVersion, RegisteredModel
from whyphi.service.core import Service
from whyphi.service.models import read_model
from whyphi.tables.rows import ParsedRows

# In default budgets, each about 100 ms of work.
_LIGHT_BUDGETS = 0.1
_LIGHT_SECONDS = 0.01
# Below this, handing a row to a thread and back costs a good part of what it saves the loop.
_INSTANT_SECONDS = 0.002
# Up to this many rows, building tables for a background used once takes longer than they save.
_ROWS_WITHOUT_TABLES = 200


class Case(NamedTuple):
    question: Question
    version: ModelVersion
    background: BackgroundLabel
    inquiry: Inquiry
    loaded: Loaded | None  # None for an inline background

    def heading(self, caller: Caller, *, is_batch: bool) -> Heading:
        return heading_for(
            caller, self.question, self.version, self.background, self.inquiry, is_batch=is_batch
        )

    def inline_background(self) -> dict[str, Any] | None:
        stated = self.question.background
        return vars(stated) if isinstance(stated, InlineBackground) else None

    def answer_one(self, parsed: ParsedRows, expected: ExpectedPrediction | None) -> Answer:
        start = time.perf_counter()
        [answer] = self.inquiry.answer(parsed, [expected])
        if self.loaded is not None and self.inquiry.is_closed_form():
            self.loaded.seconds[self._pace_key()] = time.perf_counter() - start
        return answer

    def is_instant(self) -> bool:
        """Whether a row can be answered on the event loop."""
        return self._seconds_per_row(unknown=1.0) < _INSTANT_SECONDS

    def is_light(self, evaluations: int) -> bool:
        head = self.inquiry.engine.model.scorers[self.inquiry.plan.scale].head
        if self.loaded is None or (isinstance(head, BlackBox) and head.is_remote):
            return False
        is_few = evaluations <= _LIGHT_BUDGETS * self._default_budget()
        return is_few and self._seconds_per_row(unknown=0.0) < _LIGHT_SECONDS

    def fits_inline(self, evaluations: int, rows: int) -> bool:
        is_plain = self.question.explainer == "auto" and self.question.max_evaluations is None
        return (is_plain and rows == 1) or fits_inline(self.inquiry, evaluations, rows)

    def brief(self, caller: Caller, *, is_batch: bool) -> Brief:
        return Brief(
            version=self.version,
            catalogue=self.inquiry.catalogue,
            heading=self.heading(caller, is_batch=is_batch)._asdict(),
            inline_background=self.inline_background(),
        )

    def _default_budget(self) -> int:
        return self.version.budgets[self.inquiry.plan.scale]

    def _seconds_per_row(self, unknown: float) -> float:
        return self.loaded.seconds.get(self._pace_key(), unknown) if self.loaded else unknown

    def _pace_key(self) -> Hashable:
        plans = self.inquiry.plans()
        return tuple((plan.choice.method, plan.scale, plan.target) for plan in plans)


def recall_case(service: Service, question: Question) -> Case | None:
    """The case, if it is at hand and ready: this neither reads the store nor prepares anything."""
    model: RegisteredModel | None = service.memory.recall(("model", question.model))
    if model is None or isinstance(question.background, InlineBackground):
        return None
    try:
        version = find_live_version(model, question.version)
        background = find_background(version, question.background)
    except WhyphiError:
        return None  # another replica may just have added it
    loaded = service.cache.peek(version, background.sha256)
    if loaded is None:
        return None
    case = _case(question, version, background, loaded.engine, loaded)
    return case if all(map(loaded.engine.is_ready, case.inquiry.plans())) else None


async def open_case(service: Service, caller: Caller, question: Question, rows: int) -> Case:
    if case := recall_case(service, question):
        return case
    model = await service.lanes["light"].run(read_model, service, caller, question.model)
    version = find_live_version(model, question.version)
    if isinstance(question.background, InlineBackground):
        return await service.lanes["heavy"].run(
            _inline_case, service, question, version, question.background, rows
        )
    background = find_background(version, question.background)
    return recall_case(service, question) or await service.lanes["loading"].run(
        _load_case, service, question, version, background
    )


def _load_case(
    service: Service, question: Question, version: ModelVersion, background: BackgroundLabel
) -> Case:
    loaded = service.cache.get(version, background.sha256)
    case = _case(question, version, background, loaded.engine, loaded)
    for plan in case.inquiry.plans():
        service.cache.prepare(loaded, plan)
    return case


def _inline_case(
    service: Service, question: Question, version: ModelVersion, inline: InlineBackground, rows: int
) -> Case:
    background, label = inline_background(version, inline)
    engine = service.cache.engine(version, background, tables=rows > _ROWS_WITHOUT_TABLES)
    return _case(question, version, label, engine, None)


def _case(
    question: Question,
    version: ModelVersion,
    background: BackgroundLabel,
    engine: Engine,
    loaded: Loaded | None,
) -> Case:
    catalogue = version.reasons.catalogue if version.reasons else None
    return Case(question, version, background, inquiry_for(engine, question, catalogue), loaded)


def inherit_ids(service: Service, caller: Caller, rows: Sequence[dict[str, Any]]) -> None:
    """A row that re-examines a record is filed under the same decision and subject."""
    if not any("derived_from" in asked for asked in rows):
        return
    with service.database.read() as connection:
        for asked in rows:
            if "derived_from" not in asked:
                continue
            try:
                parent = search.payload_of(search.find(connection, asked["derived_from"], caller))
            except NotFound as error:
                raise invalid_field("derived_from", error.detail) from error
            answer = orjson.loads(parent)["answer"]
            for key in ("decision_id", "subject_id"):
                if answer[key] is not None:
                    asked.setdefault(key, answer[key])
