"""What `whyphi audit verify` reads and says."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from whyphi.cli.terminal import say, say_json, warn
from whyphi.schemas.audit import Finding, Verification
from whyphi.schemas.errors import invalid_field

_MOST_REPLAYS_LISTED = 10


def parse_public_key(text: str) -> bytes:
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text.strip()):
        raise invalid_field("--public-key", "It is 64 hex digits: see `whyphi audit checkpoint`.")
    return bytes.fromhex(text)


def read_checkpoint(given: str | None, option: str) -> str | None:
    if given is None:
        return None
    # Unlike pathlib, this takes a checkpoint itself for a name that doesn't exist.
    is_file = os.path.isfile(given)  # noqa: PTH113
    text = Path(given).read_text("utf-8-sig", errors="replace") if is_file else given
    if not re.fullmatch(r"[0-9a-f.]{1,1000}", text.strip()):
        raise invalid_field(option, "This is neither a checkpoint nor a file of just one.")
    return text.strip()


def check_bundle(path: Path, keys: Sequence[bytes], run_code: bool, as_json: bool) -> bool:
    from whyphi.audit.bundle_check import verify_bundle
    from whyphi.service.settings import read_settings

    result = verify_bundle(path, keys, read_settings().model_policy(), run_code=run_code)
    if as_json:
        say_json(result)
    else:
        say(f"The bundle {'verifies' if result.ok else 'FAILS'}. Records: {result.records:,}.")
        _say_findings(result.findings)
        counts = ", ".join(f"{count:,} {outcome}" for outcome, count in result.replayed.items())
        say(f"Replayed: {counts or 'none'}.")
        # A mismatch must not be crowded out by records that merely can't be replayed.
        listed = sorted(result.not_matched.items(), key=lambda pair: pair[1].outcome)
        for record_id, replay in listed[:_MOST_REPLAYS_LISTED]:
            say(f"  {record_id}: {replay.outcome}. {replay.cause}")
    if not keys:
        warn("A bundle verifies only with --public-key, which `whyphi audit checkpoint` prints.")
    return result.ok


def trusting_only(keys: Sequence[bytes], result: Verification) -> Verification:
    """A server checks with its own keys, so its word holds only if those are the trusted ones."""
    findings = [
        Finding(kind="bad_seal", detail=f"The server trusts a key that was not given: {key}.")
        for key in result.public_keys
        if keys and bytes.fromhex(key) not in keys
    ]
    if not findings:
        return result
    return result.model_copy(update={"ok": False, "findings": [*findings, *result.findings]})


def say_verification(result: Verification, had_checkpoint: bool, as_json: bool) -> None:
    if as_json:
        say_json(result)
        return
    say(
        f"The chain {'verifies' if result.ok else 'FAILS'}. Records: {result.records:,} "
        f"({result.erased:,} erased, {result.unsealed:,} not yet sealed). Seals: {result.seals:,}."
    )
    say(result.span.in_words())
    _say_findings(result.findings)
    say(f"Public key: {', '.join(result.public_keys)}")
    if not had_checkpoint:
        say("Without --checkpoint, this can't show whether the newest records were cut off.")


def _say_findings(findings: Sequence[Finding]) -> None:
    for finding in findings:
        places = {"record": finding.record_id, "position": finding.position, "seal": finding.seal}
        where = "".join(f", {name} {at}" for name, at in places.items() if at is not None)
        say(f"  {finding.kind}{where}: {finding.detail}")
