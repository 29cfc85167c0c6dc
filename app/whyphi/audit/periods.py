"""The summary and the table of decisions in a period's bundle.

Both are worked out from the bundle's own records, so exporting and verifying share this code.
"""

import csv
import io
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice, zip_longest
from tempfile import TemporaryFile
from typing import Any, BinaryIO
from zipfile import ZipFile

import orjson
import pyarrow as pa

from whyphi.cohorts.columns import is_repeat, tables_by_version
from whyphi.cohorts.summary import summarise
from whyphi.schemas.audit import Finding
from whyphi.schemas.errors import InvalidInput
from whyphi.schemas.registry import VersionFacts
from whyphi.tables.writing import write_chunks

SUMMARY, DECISIONS = "summary.json", "decisions.csv"

Line = dict[str, Any]

_MOST_ATTRIBUTES = 100
_ROWS_AT_ONCE = 5000
_COLUMNS = (
    *("id", "decision_id", "subject_id", "decided_at", "model", "version", "outcome"),
    *("decision_score", "cutoff", "prediction", "probability", "reasons", "tags", "protected"),
)


def read_lines(archive: ZipFile, name: str, binary: Collection[str] = ()) -> Iterator[Line]:
    """Each line of a bundle's member, parsed. The fields in `binary` are turned from hex."""
    with archive.open(name) as member:
        for fields in map(orjson.loads, member):
            yield fields | {key: bytes.fromhex(fields[key]) for key in binary}


@contextmanager
def summary_and_table(archive: ZipFile) -> Iterator[tuple[dict[str, Any], BinaryIO]]:
    """The content of `SUMMARY`, and a file with that of `DECISIONS`, from one reading.

    The table waits in a file because a zip file can't be read while a member is being written.
    """
    facts = (VersionFacts(**each["facts"]) for each in orjson.loads(archive.read("versions.json")))
    features = {(version.name, version.version): version.features for version in facts}
    tables: defaultdict[str, list[pa.Table]] = defaultdict(list)
    attributes: defaultdict[str, set[str]] = defaultdict(set)

    def chunks() -> Iterator[dict[str, list[Any]]]:
        decisions = _decisions(archive)
        while page := list(islice(decisions, _ROWS_AT_ONCE)):
            keyed = (((row["model"], row["version"]), row["position"], each) for row, each in page)
            for (model, _), table in tables_by_version(keyed, features).items():
                tables[model].append(table)
            for row, content in page:
                attributes[row["model"]].update(content.get("protected") or ())
            columns = zip(*(_cells(*each) for each in page), strict=True)
            yield dict(zip(_COLUMNS, map(list, columns), strict=True))

    with TemporaryFile() as file:
        file.writelines(write_chunks("csv", dict.fromkeys(_COLUMNS, ()), chunks()))
        file.seek(0)
        yield _summary(tables, attributes), file


def period_findings(archive: ZipFile) -> Iterator[Finding]:
    """Work out the summary and the table again, and report each that the bundle has otherwise."""
    detail = "{!r} does not follow from the bundle's records."
    with (
        summary_and_table(archive) as (summary, table),
        io.TextIOWrapper(archive.open(DECISIONS), "utf-8", newline="") as stated,
    ):
        if not _agree(orjson.loads(archive.read(SUMMARY)), summary):
            yield Finding(kind="edited", detail=detail.format(SUMMARY))
        again = csv.reader(line.decode() for line in table)
        if any(one != other for one, other in zip_longest(csv.reader(stated), again)):
            yield Finding(kind="edited", detail=detail.format(DECISIONS))


def _summary(tables: dict[str, list[pa.Table]], attributes: dict[str, set[str]]) -> dict[str, Any]:
    """By model: a `CohortSummary` of `all` its decisions, and one by each protected attribute.

    An attribute with too many groups to summarise has None.
    """

    def summary(model: str, by: str | None = None) -> dict[str, Any] | None:
        try:
            return summarise(tables[model], by).model_dump(mode="json")
        except InvalidInput:
            return None

    return {
        model: {
            "all": summary(model),
            "protected": {
                name: summary(model, f"protected.{name}")
                for name in sorted(attributes[model])[:_MOST_ATTRIBUTES]
            },
        }
        for model in sorted(tables)
    }


def _cells(row: Line, content: dict[str, Any]) -> list[Any]:
    answer = content["answer"]
    known = answer | {
        "decided_at": answer.get("decided_at") or answer["created_at"],
        "model": row["model"],
        "version": row["version"],
        "reasons": " ".join(reason["code"] for reason in answer["reasons"] or ()),
        "tags": answer.get("tags") and orjson.dumps(answer["tags"]).decode(),
        "protected": content.get("protected") and orjson.dumps(content["protected"]).decode(),
    }
    return [known.get(name) if known.get(name) != {} else None for name in _COLUMNS]


def _decisions(archive: ZipFile) -> Iterator[tuple[Line, dict[str, Any]]]:
    """The decisions as issued, each as its line of the bundle and its parsed payload."""
    seen = set()
    for row in read_lines(archive, "records.jsonl"):
        if row["kind"] != "explanation":
            continue
        content = orjson.loads(row["payload"])
        answer = content["answer"]
        if answer["derived_from"] or is_repeat(content):
            continue
        # Records of 0.1.0 don't say whether they are repeats.
        if "repeat_of" not in answer and answer["decision_id"] is not None:
            if (decision := (row["model"], answer["decision_id"])) in seen:
                continue
            seen.add(decision)
        yield row, content


def _agree(one: Any, other: Any) -> bool:
    """Counts and text must be equal. Means may differ by another machine's rounding."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_agree(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_agree, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-9, abs_tol=1e-12)
    return bool(one == other)
