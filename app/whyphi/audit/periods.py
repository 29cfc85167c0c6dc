"""The summary and the table of decisions in a period's bundle.

Both are worked out from the bundle's own records, so exporting and verifying share this code.
"""

import csv
import io
import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice, zip_longest
from tempfile import TemporaryFile
from typing import Any
from zipfile import ZipFile

import orjson
import pyarrow as pa

from whyphi.cohorts.columns import TableBuilder, encoded
from whyphi.cohorts.summary import summarise
from whyphi.schemas.audit import Finding
from whyphi.schemas.errors import InvalidInput
from whyphi.schemas.registry import VersionFacts
from whyphi.tables.writing import write_chunks

SUMMARY, DECISIONS = "summary.json", "decisions.csv"

_MOST_ATTRIBUTES = 100
_ROWS_AT_ONCE = 5000
_COLUMNS = (
    *("id", "decision_id", "subject_id", "decided_at", "model", "version", "outcome"),
    *("decision_score", "cutoff", "prediction", "probability", "reasons", "tags", "protected"),
)


def summary_of(archive: ZipFile) -> dict[str, Any]:
    """By model: a `CohortSummary` of `all` its decisions, and one by each protected attribute.

    An attribute with too many groups to summarise has None.
    """
    facts = (VersionFacts(**each["facts"]) for each in orjson.loads(archive.read("versions.json")))
    features = {(version.name, version.version): version.features for version in facts}
    tables: defaultdict[str, list[pa.Table]] = defaultdict(list)
    attributes: defaultdict[str, set[str]] = defaultdict(set)
    for page in _decisions(archive):
        builders: dict[tuple[str, int], TableBuilder] = {}
        for row, content in page:
            if (key := (row["model"], row["version"])) not in builders:
                builders[key] = TableBuilder(features[key])
            builders[key].add(row["position"], content)
            attributes[row["model"]].update(content.get("protected") or ())
        for (model, _), builder in builders.items():
            tables[model].append(encoded(builder.table()))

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


def table_of(archive: ZipFile) -> Iterator[bytes]:
    """Yield a CSV file with a line for each decision. The archive is read at once."""

    def cells(row: dict[str, Any], content: dict[str, Any]) -> list[Any]:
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

    pages = (zip(*(cells(*each) for each in page), strict=True) for page in _decisions(archive))
    chunks = (dict(zip(_COLUMNS, map(list, columns), strict=True)) for columns in pages)
    # A zip file can't be read while one of its members is being written.
    file = TemporaryFile()  # noqa: SIM115
    file.writelines(write_chunks("csv", dict.fromkeys(_COLUMNS, ()), chunks))
    file.seek(0)

    def lines() -> Iterator[bytes]:
        with file:
            yield from file

    return lines()


def period_findings(archive: ZipFile) -> Iterator[Finding]:
    """Work out the summary and the table again, and report each that the bundle has otherwise."""
    detail = "{!r} does not follow from the bundle's records."
    if not _agree(orjson.loads(archive.read(SUMMARY)), summary_of(archive)):
        yield Finding(kind="edited", detail=detail.format(SUMMARY))
    with io.TextIOWrapper(archive.open(DECISIONS), "utf-8", newline="") as stated:
        again = csv.reader(line.decode() for line in table_of(archive))
        if sum(one != other for one, other in zip_longest(csv.reader(stated), again)):
            yield Finding(kind="edited", detail=detail.format(DECISIONS))


def _decisions(archive: ZipFile) -> Iterator[list[tuple[dict[str, Any], dict[str, Any]]]]:
    """Pages of the decisions as issued, each as its line of the bundle and its parsed payload."""
    seen = set()

    def issued() -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        with archive.open("records.jsonl") as member:
            for row in map(orjson.loads, member):
                if row["kind"] != "explanation":
                    continue
                content = orjson.loads(row["payload"])
                answer = content["answer"]
                if answer["derived_from"] or answer.get("repeat_of"):
                    continue
                # Records of 0.1.0 don't say whether they are repeats.
                if "repeat_of" not in answer and answer["decision_id"] is not None:
                    if (decision := (row["model"], answer["decision_id"])) in seen:
                        continue
                    seen.add(decision)
                yield row, content

    found = issued()
    return iter(lambda: list(islice(found, _ROWS_AT_ONCE)), [])


def _agree(one: Any, other: Any) -> bool:
    """Counts and text must be equal. Means may differ by another machine's rounding."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_agree(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_agree, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-9, abs_tol=1e-12)
    return bool(one == other)
