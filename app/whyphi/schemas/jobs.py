"""Work that is too large to answer within one request."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from whyphi.schemas.audit import Verification
from whyphi.schemas.base import Name, Response
from whyphi.schemas.cohorts import Backtest
from whyphi.schemas.errors import Problem
from whyphi.schemas.explanations import BatchExplanation, Explanation, ModelLabel
from whyphi.schemas.records import Paging, Replay
from whyphi.schemas.recourse import Recourse

JobStatus = Literal["queued", "running", "succeeded", "failed", "cancelled"]
JobResult = Explanation | BatchExplanation | Replay | Recourse | Backtest | Verification


class Progress(Response):
    done: int
    total: int
    unit: Literal["evaluations", "rows", "records"]
    seconds_left: float | None = Field(description="An estimate, once there is one.")


class RowCounts(Response):
    total: int
    recorded: int = Field(description="So far. They stay on record if the job ends early.")
    failed: int = Field(description="Those of the recorded rows that got an error, and no values.")

    def in_words(self) -> str:
        """As in: 7 explained, 2 failed, 1 not reached."""
        counts = {
            "explained": self.recorded - self.failed,
            "failed": self.failed,
            "not reached": self.total - self.recorded,
        }
        return ", ".join(f"{count:,} {word}" for word, count in counts.items() if count)


class JobCaller(Response):
    """The key that started a job."""

    id: str
    name: str


class Job(Response):
    id: str
    kind: Literal["explanation", "batch", "replay", "recourse", "backtest", "verification"]
    created_at: datetime
    model: ModelLabel | None = Field(description="`null` for a verification.")
    status: JobStatus
    caller: JobCaller
    progress: Progress
    rows: RowCounts | None = Field(description="Of a batch. It succeeds even if every row fails.")
    result: JobResult | None = Field(
        description="What the request would have got inline. `null` in a list, and for a large "
        "batch or backtest: `GET /jobs/{id}/result` always has it."
    )
    error: Problem | None


class JobPage(Response):
    items: list[Job]
    next_cursor: str | None


class JobSearch(Paging):
    status: JobStatus | None = None
    model: Name | None = None
