"""A job's question, less its rows: all that a worker needs besides the stored files."""

from typing import Any, Literal

from pydantic import BaseModel

from whyphi.audit.issuing import Heading
from whyphi.audit.replay import Evidence, restate
from whyphi.explain.answers import Inquiry
from whyphi.registry.cache import EngineCache
from whyphi.registry.inquiries import inline_background, inquiry_for
from whyphi.schemas.explanations import InlineBackground, Question
from whyphi.schemas.registry import VersionFacts
from whyphi.schemas.specs import ReasonCatalogue


class Brief(BaseModel):
    """Fixed when the job is accepted, so that a moved alias or a new catalogue can't change it."""

    version: VersionFacts
    catalogue: ReasonCatalogue | None
    # To explain rows: a `Heading`, and the rows of an inline background.
    heading: dict[str, Any] = {}
    inline_background: dict[str, Any] | None = None
    # To replay: an `ExplanationRecord`, and the method in its envelope.
    record: dict[str, Any] = {}
    method: str = ""

    @property
    def kind(self) -> Literal["explanation", "batch", "replay"]:
        if self.record:
            return "replay"
        return "batch" if self.heading["is_batch"] else "explanation"

    @property
    def evidence(self) -> Evidence:
        return Evidence(self.record, self.method, self.version, self.catalogue)

    def inquiry(self, cache: EngineCache) -> Inquiry:
        if self.record:
            return restate(self.evidence, cache)[0]
        heading = Heading(**self.heading)
        question = Question(**{**heading.request, "background": None})
        if self.inline_background is not None:
            inline = InlineBackground(**self.inline_background)
            background, _ = inline_background(self.version, inline)
            engine = cache.engine(self.version, background, tables=heading.is_batch)
            return inquiry_for(engine, question, self.catalogue)
        loaded = cache.get(self.version, heading.background["sha256"])
        inquiry = inquiry_for(loaded.engine, question, self.catalogue)
        for plan in inquiry.plans():
            cache.prepare(loaded, plan)
        return inquiry
