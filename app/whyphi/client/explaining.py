"""Explanations, and the jobs that make the large ones."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from whyphi.client import questions
from whyphi.client.encoding import fits_parquet, json_row, json_rows, needs_names
from whyphi.client.exchange import route
from whyphi.client.files import FilePath, replacing
from whyphi.client.options import BatchOptions, FileOptions, RowOptions
from whyphi.client.results import BatchExplanation, Explanation
from whyphi.client.session import Session
from whyphi.client.steps import Call, Steps, operation, work
from whyphi.schemas.errors import invalid_field
from whyphi.schemas.jobs import Job, JobPage
from whyphi.schemas.records import Replay
from whyphi.schemas.registry import ModelVersion
from whyphi.tables.table import as_table, is_pandas

_MEDIA_TYPES = {
    ".csv": "text/csv",
    ".parquet": "application/vnd.apache.parquet",
    ".jsonl": "application/x-ndjson",
}


class Explaining(Session):
    @operation
    def explain(self, model: str, row: Any, **options: Unpack[RowOptions]) -> Steps[Explanation]:
        """Explain one row: a dict, a list, an array, a Series or a DataFrame. NaN is missing."""
        row = json_row(row, (yield from self._names_for(row, model, options)))
        asked = yield from self._with_background_rows(model, options)
        return (yield from self._ask(questions.row_call(model, row, asked), Explanation))

    @operation
    def explain_batch(
        self, model: str, rows: Any, **options: Unpack[BatchOptions]
    ) -> Steps[BatchExplanation]:
        """Explain a DataFrame, a 2-D array, a list of rows or a file. A bad row costs itself."""
        if isinstance(rows, str | os.PathLike):
            call = questions.path_call(model, rows, options)
            return (yield from self._ask(call, BatchExplanation))
        asked = yield from self._with_background_rows(model, options)
        if is_pandas(rows, "DataFrame"):
            call = yield from self._frame_call(model, rows, asked)
        else:
            names = yield from self._names_for(rows, model, options)
            rows = yield from work(lambda: json_rows(rows, names))
            call = yield from work(lambda: questions.rows_call(model, rows, asked))
        batch = yield from self._ask(call, BatchExplanation)
        batch.remember(rows)
        return batch

    def _names(self, model: str, options: Mapping[str, Any]) -> Steps[list[str]]:
        path = route("models", model, "versions", options.get("version") or "default")
        return [each.name for each in (yield from self._get(ModelVersion, path)).features]

    def _names_for(self, rows: Any, model: str, options: Mapping[str, Any]) -> Steps[list[str]]:
        """The model's features, fetched only if these rows can't be sent without them."""
        return (yield from self._names(model, options)) if needs_names(rows) else []

    def _with_background_rows(
        self, model: str, options: Mapping[str, Any]
    ) -> Steps[Mapping[str, Any]]:
        """The options, with an inline background's rows as JSON."""
        background = options.get("background")
        if not isinstance(background, Mapping) or "rows" not in background:
            return options
        names = yield from self._names_for(background["rows"], model, options)
        return {
            **options,
            "background": {**background, "rows": json_rows(background["rows"], names)},
        }

    def _frame_call(self, model: str, frame: Any, options: Mapping[str, Any]) -> Steps[Call]:
        table = yield from work(lambda: as_table(frame))
        if fits_parquet(table) and not questions.needs_json(options):
            return (yield from work(lambda: questions.parquet_call(model, table, options)))
        names = yield from self._names(model, options)
        return (yield from work(lambda: questions.table_as_json_call(model, table, names, options)))

    @operation
    def explain_file(
        self, model: str, source: FilePath, output: FilePath, **options: Unpack[FileOptions]
    ) -> Steps[None]:
        """Explain a file of rows into a .csv, .parquet or .jsonl file, holding neither in memory.

        `output` appears only once it is whole. A row that failed has an `error` there.
        """
        call = questions.path_call(model, source, options)
        if Path(output).exists() and Path(output).samefile(source):
            raise invalid_field("output", "This is the file of rows. Name another.")
        yield from self._save_table(call, output)

    def _save_table(self, call: Call, output: FilePath) -> Steps[None]:
        media_type = _MEDIA_TYPES.get(Path(output).suffix.lower())
        if media_type is None:
            raise invalid_field("output", f"Its name must end in {', '.join(_MEDIA_TYPES)}.")
        with replacing(output) as file:
            headers = {**call.headers, "Accept": media_type}
            yield from self._answer(replace(call, headers=headers, save_to=file))

    @operation
    def batch(self, batch_id: str) -> Steps[BatchExplanation]:
        """An earlier batch's answer again."""
        return self._get(BatchExplanation, route("batches", batch_id))

    @operation
    def jobs(self, *, cursor: str | None = None, limit: int | None = None) -> Steps[JobPage]:
        """A page of jobs, newest first."""
        return self._get(JobPage, "/jobs", cursor=cursor, limit=limit)

    @operation
    def job(self, job_id: str) -> Steps[Job]:
        return self._get(Job, route("jobs", job_id))

    @operation
    def wait(self, job_id: str) -> Steps[Explanation | BatchExplanation | Replay]:
        """Follow a job to its end, and return its result or raise its error."""
        job = yield from self._follow(job_id)
        kinds: dict[str, type[Explanation | BatchExplanation | Replay]] = {
            "explanation": Explanation,
            "batch": BatchExplanation,
            "replay": Replay,
        }
        result: Any = yield from self._get(kinds[job.kind], route("jobs", job_id, "result"))
        return result  # type: ignore[no-any-return]

    @operation
    def save_result(self, job_id: str, output: FilePath) -> Steps[None]:
        """Follow a batch's job to its end, and write its result as `explain_file` would have."""
        if (yield from self._follow(job_id)).kind != "batch":
            raise invalid_field("job_id", "Only a batch's result is a table.")
        yield from self._save_table(Call("GET", route("jobs", job_id, "result")), output)

    @operation
    def cancel(self, job_id: str) -> Steps[Job]:
        """A job that has ended stays as it is."""
        return self._ask(Call("DELETE", route("jobs", job_id), repeatable=True), Job)
