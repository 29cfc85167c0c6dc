"""What a job is to do, less its rows: all that a worker needs besides the stored files.

A spec is fixed when the job is accepted, so a moved alias or a new catalogue can't change it.
"""

from typing import Annotated, Any, Literal, Self

import orjson
from pydantic import BaseModel, Field, TypeAdapter

from whyphi.audit.replay import Evidence, restate
from whyphi.explain.engine import Engine
from whyphi.explain.plan import Plan
from whyphi.records.issuing import RequestMetadata
from whyphi.records.record import dump_with_rows
from whyphi.registry.cache import EngineCache
from whyphi.registry.resolve import ResolvedRequest, load_plan
from whyphi.schemas.decisions import DecisionRule
from whyphi.schemas.explanations import CommonRequest, InlineBackground
from whyphi.schemas.recourse import RecourseQuestion
from whyphi.schemas.registry import VersionFacts
from whyphi.schemas.specs import ReasonCatalogue
from whyphi.store.ids import MAX_ROWS

MANY_ROWS = ("batch", "backtest")
"""The kinds of job that carry on when one row fails or is erased."""


class ExplainSpec(BaseModel):
    """The stored form of a `ResolvedRequest`. With a `question`, it is a search for plans."""

    kind: Literal["explanation", "batch", "recourse", "backtest"]
    version: VersionFacts
    catalogue: ReasonCatalogue | None
    heading: dict[str, Any]  # a `RequestMetadata`
    inline_background: dict[str, Any] | None
    rule: DecisionRule | None = None
    question: RecourseQuestion | None = None

    @classmethod
    def of(
        cls,
        resolved: ResolvedRequest,
        metadata: RequestMetadata,
        question: RecourseQuestion | None = None,
    ) -> Self:
        inline = resolved.inline_background
        return cls(
            kind="recourse" if question else "batch" if metadata.is_batch else "explanation",
            question=question,
            version=resolved.version,
            catalogue=resolved.plan.catalogue,
            rule=resolved.plan.rule,
            heading=metadata._asdict(),
            inline_background=vars(inline) if inline else None,
        )

    @property
    def metadata(self) -> RequestMetadata:
        return RequestMetadata(**self.heading)

    def load(self, cache: EngineCache) -> tuple[Engine, Plan]:
        metadata, inline = self.metadata, self.inline_background
        options = CommonRequest(**{**metadata.request, "background": None})
        background = InlineBackground(**inline) if inline else metadata.background["sha256"]
        rows = MAX_ROWS if metadata.is_batch else 1
        return load_plan(cache, self.version, background, options, self.catalogue, rows, self.rule)


class ReplaySpec(BaseModel):
    """The stored form of an `Evidence`."""

    kind: Literal["replay"] = "replay"
    version: VersionFacts
    catalogue: ReasonCatalogue | None
    record: dict[str, Any]
    method: str
    rule: DecisionRule | None = None

    @property
    def question(self) -> RecourseQuestion | None:
        return self.evidence.question

    @property
    def evidence(self) -> Evidence:
        return Evidence(self.record, self.method, self.version, self.catalogue, self.rule)

    def load(self, cache: EngineCache) -> tuple[Engine, Plan]:
        return restate(self.evidence, cache)


JobSpec = ExplainSpec | ReplaySpec

_ANY_SPEC: TypeAdapter[JobSpec] = TypeAdapter(Annotated[JobSpec, Field(discriminator="kind")])


def write_spec(spec: JobSpec) -> bytes:
    """The bytes to store. They leave out `kind`, which is a column of the job."""
    return dump_with_rows(spec.model_dump(exclude={"kind"}))


def read_spec(kind: str, data: bytes) -> JobSpec:
    return _ANY_SPEC.validate_python({**orjson.loads(data), "kind": kind})
