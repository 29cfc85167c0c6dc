"""Runs a search for plans, and makes the record that keeps its answer."""

from whyphi.explain.engine import Engine
from whyphi.records.issuing import Chunk, RequestMetadata
from whyphi.records.record import IdHasher, Record, salted
from whyphi.recourse.search import VERSION, RecourseSearch
from whyphi.schemas.recourse import RecourseQuestion
from whyphi.store.ids import created_at, row_id


def issue_recourse(
    metadata: RequestMetadata,
    hasher: IdHasher,
    chunk: Chunk,
    engine: Engine,
    question: RecourseQuestion,
) -> Record:
    """The record of the plans for the chunk's one row. Its answer is a `Recourse`."""
    [asked], rows = chunk.asked, chunk.parsed.rows
    names = (feature.name for feature in engine.signature.features)
    answer = {
        "id": row_id(metadata.id, 0),
        "created_at": created_at(metadata.id),
        "model": metadata.model,
        "background": metadata.background,
        **RecourseSearch(engine, question).find(rows).model_dump(),
        "values": dict(zip(names, engine.parser.cells(rows)[0], strict=True)),
        "decision_revision": metadata.decision_revision,
        **{key: asked.get(key) for key in ("decision_id", "subject_id", "derived_from")},
    }
    provenance = {
        **metadata.provenance,
        "catalogue_sha256": None,
        "method_versions": {"recourse": VERSION},
        "max_evaluations": question.max_evaluations,
    }
    content = {
        "answer": answer,
        "request": asked,
        "caller": metadata.caller,
        "batch_id": None,
        "provenance": provenance,
    }
    return Record(
        row_id(metadata.id, 0),
        "recourse",
        metadata.caller["id"],
        metadata.model["name"],
        metadata.model["version"],
        f"recourse/{VERSION}",
        *salted(content),
        hasher.decision(asked.get("decision_id")),
        hasher.subject(asked.get("subject_id")),
        asked.get("derived_from"),
    )
