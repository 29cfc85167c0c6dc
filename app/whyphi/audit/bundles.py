"""Writes one archive that shows some records to be genuine, with no server.

manifest.json, manifest.sig   what was asked for and each member's hash, and its signature
records.jsonl, seals.jsonl    the records, and the seals that cover them, in the chain's order
versions.json                 each model version's facts, reason catalogues and decision rules
files/SHA256                  models and backgrounds
shared/SHA256                 what packed records have in common
summary.json, decisions.csv   for a period: its counts, and a line for each decision
index.html                    for reading
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from hashlib import sha256
from typing import Any, BinaryIO
from zipfile import ZIP_DEFLATED, ZipFile

import orjson
from jinja2 import Environment, PackageLoader
from pydantic import BaseModel
from sqlalchemy import ColumnElement, select

from whyphi.audit import periods
from whyphi.audit.sealer import Sealer
from whyphi.audit.seals import Seal
from whyphi.plots import wording
from whyphi.records.record import (
    ENVELOPE,
    JSON,
    IdHasher,
    PayloadReader,
    dump_with_rows,
    is_packed,
    unpack,
)
from whyphi.records.search import ROW_KINDS, StoredRow, as_record, matching
from whyphi.registry.reading import read_catalogue, read_model, read_rule
from whyphi.registry.resolve import find_version
from whyphi.schemas.audit import ExportRequest
from whyphi.schemas.errors import NotFound, TooLarge
from whyphi.schemas.keys import Caller
from whyphi.schemas.records import ExplanationRecord, RefusalRecord
from whyphi.schemas.recourse import CAUTION, RecourseRecord
from whyphi.schemas.registry import VersionFacts
from whyphi.store.blobs import get_blob
from whyphi.store.database import Database
from whyphi.store.ids import now, request_id_of
from whyphi.store.tables import records, seals

BUNDLE_FORMAT = 2  # 1 had no packed records
SIGNED_PREFIX = b"whyphi bundle "
MAX_RECORDS = 1_000_000

_INDEXED_RECORDS = 1000
_PAGE = 500
_SCHEMAS: dict[str, type[BaseModel]] = {
    "explanation": ExplanationRecord,
    "recourse": RecourseRecord,
}


class BundleWriter:
    def __init__(self, database: Database, hasher: IdHasher, sealer: Sealer) -> None:
        self._database = database
        self._hasher = hasher
        self._sealer = sealer
        self._hashes: dict[str, str] = {}
        self._catalogues: dict[tuple[str, int], set[int]] = {}
        self._rules: defaultdict[tuple[str, int], set[int]] = defaultdict(set)
        self._backgrounds: set[str] = set()
        self._shared: set[str] = set()
        self._shown: list[dict[str, Any]] = []
        self._versions: dict[tuple[str, int], VersionFacts] = {}
        self._count = 0

    def write(self, file: BinaryIO, request: ExportRequest, caller: Caller) -> list[int]:
        """Returns the positions of the records that were chosen."""
        is_personal = request.decision_id is not None or request.subject_id is not None
        with_data = not is_personal if request.include_data is None else request.include_data
        positions = self._positions(matching(request, caller, self._hasher), with_data)
        with ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1) as archive:
            self._add(archive, "records.jsonl", self._record_lines(positions))
            self._add(archive, "seals.jsonl", self._seal_lines(positions))
            for digest in sorted(self._shared):
                self._add(archive, f"shared/{digest}", [get_blob(self._database, digest)])
            left_out = self._add_models(archive, with_data)
            if not is_personal:
                with periods.summary_and_table(archive) as (summary, table):
                    text = orjson.dumps(summary, option=orjson.OPT_INDENT_2)
                    self._add(archive, periods.SUMMARY, [text])
                    self._add(archive, periods.DECISIONS, table)
            manifest = {
                "format": BUNDLE_FORMAT,
                "created_at": now(),
                "exported_by": caller.name,
                "scope": request.model_dump(mode="json", exclude_none=True),
                "records": self._count,
                "left_out": left_out,
                "public_keys": [key.hex() for key in self._sealer.public_keys],
            }
            pages = Environment(loader=PackageLoader("whyphi.audit"), autoescape=True)
            shown = [*map(self._for_reading, self._shown)]
            index = pages.get_template("bundle.html").render(
                manifest, shown=shown, with_data=with_data, caution=CAUTION, wording=wording
            )
            self._add(archive, "index.html", [index.encode()])
            signed = orjson.dumps({**manifest, "members": self._hashes}, option=orjson.OPT_INDENT_2)
            archive.writestr("manifest.json", signed)
            archive.writestr("manifest.sig", self._sealer.key.sign(SIGNED_PREFIX + signed).hex())
        return positions

    def _positions(self, conditions: list[ColumnElement[bool]], with_data: bool) -> list[int]:
        head = self._sealer.seal_pending()
        with self._database.read() as connection:
            sealed = records.c.position + 0 <= (head.last_position if head else 0)
            found = connection.execute(
                select(records.c.position, records.c.id)
                .where(*conditions, sealed, records.c.kind.not_in(("request", "backtest")))
                .limit(MAX_RECORDS + 1)
            ).all()
            if not found:
                raise NotFound("No record matches, so there is nothing to export.")
            if len(found) > MAX_RECORDS:
                raise TooLarge(f"A bundle holds at most {MAX_RECORDS:,} records. Split the period.")
            positions = {row.position for row in found}
            # An inline background is in the record of its request.
            requests = list({request_id_of(row.id) for row in found}) if with_data else []
            for start in range(0, len(requests), _PAGE):
                shared = records.c.id.in_(requests[start : start + _PAGE])
                positions.update(
                    connection.scalars(select(records.c.position).where(shared, sealed))
                )
        return sorted(positions)

    def _record_lines(self, positions: list[int]) -> Iterator[bytes]:
        for start in range(0, len(positions), _PAGE):
            page = records.c.position.in_(positions[start : start + _PAGE])
            with self._database.read() as connection:
                rows = connection.execute(select(records).where(page).order_by("position")).all()
                reader = PayloadReader(connection)
                lines = [self._record_line(row, reader) for row in rows if row.payload is not None]
            yield from lines

    def _record_line(self, row: StoredRow, reader: PayloadReader) -> bytes:
        """Its `payload` is JSON. If the bytes that were hashed are not, they are in `packed`."""
        fields = {name: row._mapping[name] for name in (*ENVELOPE, "position", "salt")}
        content = reader.content(row.id, row.payload)
        if is_packed(row.payload):
            self._shared.add(unpack(row.payload).shared.hex())
            fields |= {"payload": dump_with_rows(content).decode(), "packed": row.payload}
        else:
            fields["payload"] = row.payload.decode()
        self._note(row, content)
        return _line(fields)

    def _note(self, row: StoredRow, content: JSON) -> None:
        """Remember what a record refers to."""
        self._count += 1
        if row.kind not in ROW_KINDS:
            return
        record = as_record(row.kind, content)
        revisions = self._catalogues.setdefault((row.model, row.version), set())
        if record.get("catalogue_revision") is not None:
            revisions.add(record["catalogue_revision"])
        if revision := record.get("decision_revision"):
            self._rules[row.model, row.version].add(revision)
        if record["background"]["name"] is not None:
            self._backgrounds.add(record["background"]["sha256"])
        if len(self._shown) < _INDEXED_RECORDS:
            self._shown.append(record)

    def _for_reading(self, record: dict[str, Any]) -> BaseModel:
        version = self._versions[record["model"]["name"], record["model"]["version"]]
        schema = _SCHEMAS.get(record["kind"], RefusalRecord)
        return schema(**version.record_as_written(record))

    def _seal_lines(self, positions: list[int]) -> Iterator[bytes]:
        covered = 0
        for position in positions:
            if position > covered:
                covering = select(seals).where(seals.c.last_position >= position)
                with self._database.read() as connection:
                    row = connection.execute(covering.order_by("last_position").limit(1)).one()
                covered = row.last_position
                yield _line(Seal(*row)._asdict())

    def _add_models(self, archive: ZipFile, with_data: bool) -> list[str]:
        """Returns the hashes of the files that were left out as other people's data."""
        versions, private, public = [], set(self._backgrounds), set[str]()
        with self._database.read() as connection:
            for (name, number), revisions in sorted(self._catalogues.items()):
                version = find_version(read_model(connection, name), str(number))
                self._versions[name, number] = version
                (private if version.embeds_training_rows else public).add(version.package_sha256)
                catalogues = [
                    read_catalogue(connection, name, number, r) for r in sorted(revisions)
                ]
                rules = [
                    read_rule(connection, name, number, r)
                    for r in sorted(self._rules[name, number])
                ]
                versions.append(
                    {
                        "facts": version.model_dump(include=set(VersionFacts.model_fields)),
                        "catalogues": [each.model_dump() for each in catalogues],
                        "decision_rules": [each.model_dump() for each in rules],
                    }
                )
        self._add(archive, "versions.json", [orjson.dumps(versions, option=orjson.OPT_INDENT_2)])
        for digest in sorted(public | private if with_data else public):
            self._add(archive, f"files/{digest}", [get_blob(self._database, digest)])
        return [] if with_data else sorted(private)

    def _add(self, archive: ZipFile, name: str, pieces: Iterable[bytes]) -> None:
        digest = sha256()
        with archive.open(name, "w", force_zip64=True) as member:
            for piece in pieces:
                digest.update(piece)
                member.write(piece)
        self._hashes[name] = digest.hexdigest()


def _line(fields: dict[str, Any]) -> bytes:
    return orjson.dumps(fields, default=bytes.hex, option=orjson.OPT_APPEND_NEWLINE)
