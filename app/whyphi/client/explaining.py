"""Explanations, and the jobs that make the large ones."""

import os
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from pydantic import BaseModel

from whyphi.client.encoding import (
    JsonRow,
    fits_parquet,
    json_bytes,
    json_row,
    json_rows,
    needs_features,
    parquet_bytes,
    table_rows,
)
from whyphi.client.exchange import route
from whyphi.client.files import FilePath, replacing
from whyphi.client.options import (
    BatchOptions,
    FileOptions,
    PlanOptions,
    RowOptions,
    SearchFilters,
    given,
    search_query,
)
from whyphi.client.results import BatchExplanation, Explanation
from whyphi.client.session import Session
from whyphi.client.steps import Call, Steps, operation, work
from whyphi.schemas.audit import Verification
from whyphi.schemas.cohorts import Backtest
from whyphi.schemas.errors import invalid_field
from whyphi.schemas.explanations import DecisionColumns, RowFacts
from whyphi.schemas.jobs import Job, JobPage
from whyphi.schemas.records import Replay
from whyphi.schemas.recourse import Recourse
from whyphi.schemas.registry import ModelVersion
from whyphi.schemas.signature import Feature
from whyphi.tables.columns import plain_value
from whyphi.tables.table import Table, as_plain_rows, as_table, is_pandas

JobResult = Explanation | BatchExplanation | Replay | Backtest | Recourse | Verification

_IDS = ("decision_id", "subject_id")
_MEDIA_TYPES = {
    ".csv": "text/csv",
    ".parquet": "application/vnd.apache.parquet",
    ".jsonl": "application/x-ndjson",
}


class Explaining(Session):
    @operation
    def explain(self, model: str, row: Any, **options: Unpack[RowOptions]) -> Steps[Explanation]:
        """Explain one row: a dict, a list, an array, a Series or a DataFrame. NaN is missing."""
        row = json_row(row, (yield from self._features_for(row, model, options)))
        asked = yield from self._with_background_rows(model, options)
        return (yield from self._ask(_row_call(model, row, asked), Explanation))

    @operation
    def explain_batch(
        self, model: str, rows: Any, **options: Unpack[BatchOptions]
    ) -> Steps[BatchExplanation]:
        """Explain a frame, a matrix, a list of rows or a file. A bad row costs itself."""
        if isinstance(rows, str | os.PathLike):
            call = _path_call(model, rows, options)
            return (yield from self._ask(call, BatchExplanation))
        asked = yield from self._with_background_rows(model, options)
        features = (
            []
            if is_pandas(rows, "DataFrame")
            else (yield from self._features_for(rows, model, options))
        )
        rows = yield from work(lambda: as_plain_rows(rows, features))
        if is_pandas(rows, "DataFrame"):
            call = yield from self._frame_call(model, rows, asked)
        else:
            rows = yield from work(lambda: json_rows(rows, features))
            call = yield from work(lambda: _rows_call(model, rows, asked))
        batch = yield from self._ask(call, BatchExplanation)
        batch.remember(rows)
        return batch

    @operation
    def recourse(
        self,
        model: str | None = None,
        row: Any = None,
        *,
        explanation: str | None = None,
        **options: Unpack[PlanOptions],
    ) -> Steps[Recourse]:
        """Find what would have to change, for a model and a row or for an explanation's id."""
        if model is not None and row is not None:
            row = json_row(row, (yield from self._features_for(row, model, options)))
        content = given({"model": model, "row": row, "explanation": explanation, **options})
        return (yield from self._ask(_json_call("/recourse", content), Recourse))

    def _features(self, model: str, options: Mapping[str, Any]) -> Steps[list[Feature]]:
        path = route("models", model, "versions", options.get("version") or "default")
        return (yield from self._get(ModelVersion, path)).features

    def _features_for(
        self, rows: Any, model: str, options: Mapping[str, Any]
    ) -> Steps[list[Feature]]:
        """The model's features, fetched only if these rows can't be sent without them."""
        return (yield from self._features(model, options)) if needs_features(rows) else []

    def _with_background_rows(
        self, model: str, options: Mapping[str, Any]
    ) -> Steps[Mapping[str, Any]]:
        """The options, with an inline background's rows as JSON."""
        background = options.get("background")
        if not isinstance(background, Mapping) or "rows" not in background:
            return options
        features = yield from self._features_for(background["rows"], model, options)
        return {
            **options,
            "background": {**background, "rows": json_rows(background["rows"], features)},
        }

    def _frame_call(self, model: str, frame: Any, options: Mapping[str, Any]) -> Steps[Call]:
        table = yield from work(lambda: as_table(frame))
        if fits_parquet(table) and not _needs_json(options):
            return (yield from work(lambda: _parquet_call(model, table, options)))
        names = [each.name for each in (yield from self._features(model, options))]
        return (yield from work(lambda: _table_as_json_call(model, table, names, options)))

    @operation
    def explain_file(
        self, model: str, source: FilePath, output: FilePath, **options: Unpack[FileOptions]
    ) -> Steps[None]:
        """Explain a file of rows into a .csv, .parquet or .jsonl file, holding neither in memory.

        `output` appears only once it is whole. A row that failed has an `error` there.
        """
        call = _path_call(model, source, options)
        if Path(output).exists() and Path(output).samefile(source):
            raise invalid_field("output", "This is the file of rows. Name another.")
        yield from self._save_table(call, output)

    @operation
    def save_records(self, output: FilePath, **filters: Unpack[SearchFilters]) -> Steps[None]:
        """Write every record that matches to a .csv, .parquet or .jsonl file."""
        yield from self._save_table(Call("GET", "/explanations", search_query(filters)), output)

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
    def wait(self, job_id: str) -> Steps[JobResult]:
        """Follow a job to its end, and return its result or raise its error."""
        job = yield from self._follow(job_id)
        kinds: dict[str, type[JobResult]] = {
            "explanation": Explanation,
            "batch": BatchExplanation,
            "replay": Replay,
            "backtest": Backtest,
            "recourse": Recourse,
            "verification": Verification,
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
        """Cancel a job. One that has ended stays as it is."""
        return self._ask(Call("DELETE", route("jobs", job_id), repeatable=True), Job)


def _row_call(model: str, row: JsonRow, options: Mapping[str, Any]) -> Call:
    return _json_call("/explain", {"model": model, "row": row, **given(options)})


def _rows_call(model: str, rows: list[JsonRow], options: Mapping[str, Any]) -> Call:
    options = given(options)
    for key in RowFacts.model_fields.keys() & options.keys():
        options[key] = [
            each if isinstance(each, Mapping | BaseModel) else _id(each)
            for each in _per_row(key, options[key])
        ]
    return _json_call("/explain/batch", {"model": model, "rows": rows, **options})


def _id(tag: Any) -> Any:
    """Whole numbers turn into floats in a column that has gaps."""
    tag = plain_value(tag)
    return int(tag) if isinstance(tag, float) and tag.is_integer() else tag


def _needs_json(options: Mapping[str, Any]) -> bool:
    """Whether an option has no place in the query that goes with a file."""
    options = given(options)
    is_inline = not isinstance(options.get("background", ""), str)
    return is_inline or any(key in options for key in RowFacts.model_fields if key not in _IDS)


def _table_as_json_call(
    model: str, table: Table, features: Sequence[str], options: Mapping[str, Any]
) -> Call:
    """Leaves out the columns that the model doesn't take, as the server does for a file."""
    options = given(options)
    for key in (*_IDS, "outcome", "decided_at"):
        if (column := _id_column(key, options)) is not None:
            options[key] = table.labels(column)
            del options[f"{key}_column"]
    for key, option in (("tags", "tag_columns"), ("protected", "protected_columns")):
        if key not in options and (names := options.pop(option, None)):
            options[key] = table.tags([names] if isinstance(names, str) else names)
    for option in DecisionColumns.model_fields.keys() & options.keys():
        raise invalid_field(option, "This batch is sent as JSON, so give a list in its place.")
    return _rows_call(model, table_rows(table, features), options)


def _parquet_call(model: str, table: Table, options: Mapping[str, Any]) -> Call:
    options, ids = given(options), {}
    for key in _IDS:
        if _id_column(key, options) is None and key in options:
            tags = _per_row(key, options.pop(key))
            if len(tags) != len(table):
                raise invalid_field(key, f"It has {len(tags)} entries for {len(table)} rows.")
            options[f"{key}_column"] = column = f"whyphi:{key}"
            ids[column] = tags
    return _file_call(model, parquet_bytes(table, ids), options)


def _path_call(model: str, source: FilePath, options: Mapping[str, Any]) -> Call:
    if _needs_json(options):
        raise invalid_field(
            "rows",
            "A file can't go with an inline background, or with a list for its rows. Name its "
            "columns instead, or pass a DataFrame or a list of rows.",
        )
    path = Path(source)
    # A pipe can be read only once, and a request may be sent twice.
    return _file_call(model, path if path.is_file() else path.read_bytes(), given(options))


def _id_column(key: str, options: Mapping[str, Any]) -> str | None:
    column: str | None = options.get(f"{key}_column")
    if column is not None and key in options:
        raise invalid_field(key, f"Give this or `{key}_column`, not both.")
    return column


def _per_row(key: str, tags: Any) -> list[Any]:
    if isinstance(tags, str | Mapping) or not hasattr(tags, "__len__"):
        raise invalid_field(key, "In a batch this is a list, with an entry or None for each row.")
    return list(tags)


def _json_call(path: str, content: dict[str, Any]) -> Call:
    headers = _headers(content.pop("idempotency_key", None), "application/json")
    return Call("POST", path, headers=headers, body=json_bytes(content), repeatable=True)


def _file_call(model: str, body: bytes | Path, options: dict[str, Any]) -> Call:
    headers = _headers(options.pop("idempotency_key", None), "application/octet-stream")
    query = {"model": model, **options}
    for key in query.keys() & {"tag_columns", "protected_columns"}:
        query[key] = query[key] if isinstance(query[key], str) else ",".join(query[key]) or None
    return Call("POST", "/explain/batch", given(query), headers, body, repeatable=True)


def _headers(key: str | None, media_type: str) -> dict[str, str]:
    key = uuid.uuid4().hex if key is None else str(key)
    if not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise invalid_field("idempotency_key", "Use printable ASCII, with no outer spaces.")
    return {"Idempotency-Key": key, "Content-Type": media_type}
