"""Checks a bundle and replays its records, with no server and no store."""

import hashlib
import json
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from itertools import repeat
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import orjson

from whyphi.audit.bundles import BUNDLE_FORMAT, SIGNED_PREFIX
from whyphi.audit.periods import SUMMARY, period_findings, read_lines
from whyphi.audit.replay import REPLAYABLE_KINDS, Evidence, replay, replay_key, unavailable
from whyphi.audit.seals import Seal, is_signed
from whyphi.audit.verification import MAX_FINDINGS
from whyphi.explain.engine import DEFAULT_MEMORY_BUDGET
from whyphi.models.policy import ModelPolicy
from whyphi.models.runtimes.worker.pool import FORBIDDEN
from whyphi.records.record import (
    ENVELOPE,
    JSON,
    PayloadReader,
    dump_with_rows,
    hash_envelope,
    hash_payload,
)
from whyphi.records.search import as_record
from whyphi.registry.cache import EngineCache
from whyphi.schemas.audit import BundleVerification, Finding
from whyphi.schemas.decisions import DecisionRevision
from whyphi.schemas.errors import InvalidInput, NotFound, Unavailable
from whyphi.schemas.records import Replay
from whyphi.schemas.registry import CatalogueRevision, VersionFacts
from whyphi.store.ids import request_id_of

_VALUES_AT_ONCE = 10_000
_SEAL_BYTES = ("previous", "public_key", "signature", "leaves")
_NO_KEY = (
    "No public key was given, so this could be anyone's bundle. Get the key from the service's "
    "owner, and not from the bundle."
)
_NOT_RUN = (
    "Its model holds Python code, which was not run. Add --run-code to run it, as "
    "WHYPHI_MODEL_CODE allows."
)


def verify_bundle(
    path: Path,
    public_keys: Collection[bytes] | None,
    policy: ModelPolicy,
    *,
    run_code: bool = False,
) -> BundleVerification:
    """Check that one of `public_keys` signed the bundle, and replay its records.

    Without a key the result is never `ok`, since anyone can sign a bundle with a key of their
    own. It still lists the keys that the bundle names, and any damage to its contents. A model's
    own code runs only with `run_code`; without, its records are not replayed.
    """
    if not run_code:
        policy = policy.model_copy(update={"model_code": "forbidden"})
    try:
        with ZipFile(path) as archive:
            return _verify(archive, public_keys, policy)
    except (BadZipFile, zlib.error, EOFError, LookupError, TypeError, ValueError) as error:
        raise InvalidInput(
            f"{path.name} is not a whole whyphi bundle: {error}", code="invalid_file"
        ) from error


def _verify(
    archive: ZipFile, public_keys: Collection[bytes] | None, policy: ModelPolicy
) -> BundleVerification:
    signed = archive.read("manifest.json")
    manifest = orjson.loads(signed)
    if manifest["format"] not in range(1, BUNDLE_FORMAT + 1):
        raise ValueError(f"its format, {manifest['format']}, needs a newer release")
    keys = set(public_keys or map(bytes.fromhex, manifest["public_keys"]))
    signature = bytes.fromhex(archive.read("manifest.sig").decode())
    findings = [] if public_keys else [Finding(kind="signer_not_checked", detail=_NO_KEY)]
    if not any(is_signed(SIGNED_PREFIX + signed, signature, key) for key in keys):
        findings.append(Finding(kind="bad_seal", detail="No trusted key signed the manifest."))
    findings += _member_findings(archive, manifest["members"])
    if {"records.jsonl", "seals.jsonl"} <= set(archive.namelist()):
        findings += _record_findings(archive, keys)

    if not findings and SUMMARY in manifest["members"]:
        findings += period_findings(archive)

    outcomes: Counter[str] = Counter()
    not_matched: dict[str, Replay] = {}
    # A model is opened only from a bundle that is as a trusted key signed it.
    for record_id, outcome in () if findings else _replays(archive, policy):
        outcomes[outcome.outcome] += 1
        if outcome.outcome != "match" and outcomes[outcome.outcome] <= MAX_FINDINGS:
            not_matched[record_id] = outcome
    return BundleVerification(
        ok=not findings and not outcomes["mismatch"],
        records=manifest["records"],
        public_keys=sorted(key.hex() for key in keys),
        findings=findings[:MAX_FINDINGS],
        replayed=outcomes,
        not_matched=not_matched,
    )


def _member_findings(archive: ZipFile, hashes: dict[str, str]) -> Iterator[Finding]:
    present = Counter(name for name in archive.namelist() if not name.endswith("/"))
    for name in present - Counter([*hashes, "manifest.json", "manifest.sig"]):
        yield Finding(kind="inserted", detail=f"The manifest does not list {name!r}.")
    for name, expected in hashes.items():
        if name not in present:
            yield Finding(kind="removed", detail=f"{name!r} is missing.")
            continue
        with archive.open(name) as member:
            actual = hashlib.file_digest(member, "sha256").hexdigest()  # type: ignore[call-overload]
        if actual != expected:
            yield Finding(kind="edited", detail=f"{name!r} is not as it was exported.")


def _record_findings(archive: ZipFile, keys: Collection[bytes]) -> Iterator[Finding]:
    sealed = read_lines(archive, "seals.jsonl", _SEAL_BYTES)
    covered, hashes = 0, {}
    reader = PayloadReader(lambda digest: archive.read(f"shared/{digest}"))
    for row in read_lines(archive, "records.jsonl", ("payload_hash", "salt")):
        while row["position"] > covered and (fields := next(sealed, None)):
            seal = Seal(**fields)
            covered, hashes = seal.last_position, seal.hashes_by_position()
            if not seal.mark().is_signed_by(keys):
                yield Finding(kind="bad_seal", detail="No trusted key signed it.", seal=seal.number)
        is_sealed = hashes.get(row["position"]) == hash_envelope([row[name] for name in ENVELOPE])
        if not is_sealed or not _has_its_payload(row, reader):
            detail = "The record is not the one that was sealed."
            yield Finding(
                kind="edited", detail=detail, record_id=row["id"], position=row["position"]
            )


def _has_its_payload(row: JSON, reader: PayloadReader) -> bool:
    """Whether a line's `payload` is what its envelope's hash commits to."""
    stored = bytes.fromhex(row["packed"]) if "packed" in row else row["payload"].encode()
    if hash_payload(row["salt"], stored) != row["payload_hash"]:
        return False
    if "packed" not in row:
        return True
    try:
        text = dump_with_rows(reader.content(row["id"], stored))
        # Another release of orjson may spell a number differently.
        stated: str = row["payload"]
        return text.decode() == stated or json.loads(text) == json.loads(stated)
    except (KeyError, ValueError, Unavailable):
        return False


def _replays(archive: ZipFile, policy: ModelPolicy) -> Iterator[tuple[str, Replay]]:
    def read_file(digest: str) -> bytes:
        if f"files/{digest}" not in archive.namelist():
            raise NotFound("Its background or model was left out, as other people's data.")
        return archive.read(f"files/{digest}")

    cache = EngineCache(read_file, policy, max_bytes=2**30, memory_budget=DEFAULT_MEMORY_BUDGET)
    with_code = set[str]()
    for records in _batches(_evidence(archive)):
        ids, package = [each.record["id"] for each in records], records[0].version.package_sha256
        if package not in with_code:
            outcomes = replay(records, cache)
            if FORBIDDEN not in (outcomes[0].cause or ""):
                yield from zip(ids, outcomes, strict=True)
                continue
            with_code.add(package)
        yield from zip(ids, repeat(unavailable(_NOT_RUN)))


def _batches(records: Iterator[Evidence]) -> Iterator[list[Evidence]]:
    """Records that can be replayed together, without holding many in memory."""
    waiting, values = defaultdict[bytes, list[Evidence]](list), 0
    for evidence in records:
        waiting[replay_key(evidence)].append(evidence)
        values += len(evidence.version.features)
        if values >= _VALUES_AT_ONCE:
            yield from waiting.values()
            waiting, values = defaultdict(list), 0
    yield from waiting.values()


def _evidence(archive: ZipFile) -> Iterator[Evidence]:
    versions, catalogues, rules = {}, {}, {}
    for entry in orjson.loads(archive.read("versions.json")):
        facts = VersionFacts(**entry["facts"])
        versions[facts.name, facts.version] = facts
        for revision in map(CatalogueRevision.model_validate, entry["catalogues"]):
            catalogues[revision.sha256] = revision.catalogue
        for each in map(DecisionRevision.model_validate, entry.get("decision_rules", ())):
            rules[each.sha256] = each.rule
    inline = {
        row["id"]: orjson.loads(row["payload"])["background"]
        for row in read_lines(archive, "records.jsonl")
        if row["kind"] == "request"
    }
    for row in read_lines(archive, "records.jsonl"):
        if row["kind"] in REPLAYABLE_KINDS:
            record = as_record(row["kind"], orjson.loads(row["payload"]))
            if background := inline.get(request_id_of(row["id"])):
                record["request"]["background"] = background
            catalogue = catalogues.get(record["provenance"]["catalogue_sha256"])
            rule = rules.get(record["provenance"].get("decision_sha256"))
            version = versions[row["model"], row["version"]]
            yield Evidence(record, row["method"], version, catalogue, rule)
