"""Records, the audit trail, erasure and keys."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

from pydantic import RootModel

from whyphi.client.exchange import parse, route
from whyphi.client.files import FilePath, replacing
from whyphi.client.options import Id, RecordFilters, SearchFilters, given, search_query
from whyphi.client.results import ExplanationRecord, RecordPage
from whyphi.client.session import Session, json_call
from whyphi.client.steps import Call, Steps, operation
from whyphi.schemas.audit import ActPage, Checkpoint, Erasure, Hold, HoldList, Verification
from whyphi.schemas.errors import InvalidInput
from whyphi.schemas.jobs import Job
from whyphi.schemas.keys import Key, KeyList, NewKey, Role
from whyphi.schemas.records import RefusalRecord, Replay
from whyphi.schemas.recourse import RecoursePage, RecourseRecord
from whyphi.schemas.sessions import SignInLink

Record = ExplanationRecord | RefusalRecord


class _AnyRecord(RootModel[Record | RecourseRecord]):
    pass


class Auditing(Session):
    @operation
    def record(self, record_id: str) -> Steps[Record | RecourseRecord]:
        """An explanation as it was issued, the refusal that was issued in its place, or plans."""
        return (yield from self._get(_AnyRecord, route("explanations", record_id))).root

    @operation
    def search(
        self,
        *,
        cursor: str | None = None,
        limit: int | None = None,
        **filters: Unpack[SearchFilters],
    ) -> Steps[RecordPage]:
        """A page of records. Pass its `next_cursor` for the next, or see `records`."""
        query = search_query(filters)
        return self._get(RecordPage, "/explanations", cursor=cursor, limit=limit, **query)

    @operation
    def recourses(
        self,
        *,
        explanation: str | None = None,
        cursor: str | None = None,
        limit: int | None = None,
        **filters: Unpack[RecordFilters],
    ) -> Steps[RecoursePage]:
        """A page of recorded plans. Pass its `next_cursor` for the next."""
        paging = {"explanation": explanation, "cursor": cursor, "limit": limit}
        return self._get(RecoursePage, "/recourse", **paging, **filters)

    @operation
    def replay(self, record_id: str) -> Steps[Replay]:
        """Compute a record again from the stored model and background, and compare."""
        call = Call("POST", route("explanations", record_id, "replay"), repeatable=True)
        return self._ask(call, Replay)

    @operation
    def verify(
        self, checkpoint: str | None = None, *, after: str | None = None
    ) -> Steps[Verification]:
        """Check the records against the chain, and follow the job if it becomes one.

        An earlier `checkpoint` also shows a cut-off tail. `after` is a checkpoint to start from.
        """
        return self._get(Verification, "/audit/verify", checkpoint=checkpoint, after=after)

    @operation
    def submit_verification(
        self, checkpoint: str | None = None, *, after: str | None = None
    ) -> Steps[Job]:
        """Start `verify` as a job, and return at once. `wait` gives its result."""
        query = given({"checkpoint": checkpoint, "after": after})
        call = Call("GET", "/audit/verify", query, {"Prefer": "respond-async"})
        return parse((yield from self._send(call)), Job)

    @operation
    def checkpoint(self) -> Steps[Checkpoint]:
        """A signed line that commits to every record so far, to keep somewhere else."""
        return self._get(Checkpoint, "/audit/checkpoint")

    @operation
    def acts(self, *, cursor: str | None = None, limit: int | None = None) -> Steps[ActPage]:
        """A page of what administrators and auditors did, newest first."""
        return self._get(ActPage, "/audit/acts", cursor=cursor, limit=limit)

    @operation
    def export(
        self,
        output: FilePath,
        *,
        include_data: bool | None = None,
        **filters: Unpack[RecordFilters],
    ) -> Steps[None]:
        """Write the bundle for a decision, a subject or a period."""
        call = json_call("POST", "/audit/export", given({**filters, "include_data": include_data}))
        with replacing(output) as file:
            yield from self._send(replace(call, save_to=file))

    @operation
    def erase(
        self,
        *,
        subject_id: Id | None = None,
        decision_id: Id | None = None,
        record_id: str | None = None,
    ) -> Steps[Erasure]:
        """Erase these records and all that derive from them, for good."""
        scope = given(
            {"subject_id": subject_id, "decision_id": decision_id, "record_id": record_id}
        )
        if len(scope) != 1:
            raise InvalidInput("Name exactly one subject, decision or record to erase.")
        return self._ask(json_call("POST", "/erasures", scope), Erasure)

    @operation
    def place_hold(
        self,
        reason: str,
        *,
        subject_id: Id | None = None,
        decision_id: Id | None = None,
        model: str | None = None,
    ) -> Steps[Hold]:
        """Stop these records from being erased or expiring."""
        scope = given({"subject_id": subject_id, "decision_id": decision_id, "model": model})
        return self._ask(json_call("POST", "/holds", {"reason": reason, **scope}), Hold)

    @operation
    def holds(self) -> Steps[list[Hold]]:
        return (yield from self._get(HoldList, "/holds")).items

    @operation
    def release_hold(self, hold_id: str) -> Steps[None]:
        yield from self._send(Call("DELETE", route("holds", hold_id)))

    @operation
    def create_key(
        self,
        name: str,
        role: Role,
        *,
        models: Sequence[str] | None = None,
        requests_per_minute: int | None = None,
    ) -> Steps[NewKey]:
        """Make a key. The answer is the only place where it is ever shown."""
        content = {"name": name, "role": role, "models": models}
        limit = {} if requests_per_minute is None else {"requests_per_minute": requests_per_minute}
        return self._ask(json_call("POST", "/keys", content | limit), NewKey)

    @operation
    def set_rate_limit(self, key_id: str, requests_per_minute: int | None) -> Steps[Key]:
        """Limit a key's requests in each server process. `None` lifts the limit."""
        path, content = (
            route("keys", key_id, "rate-limit"),
            {"requests_per_minute": requests_per_minute},
        )
        return self._ask(json_call("PUT", path, content, repeatable=True), Key)

    @operation
    def list_keys(self) -> Steps[list[Key]]:
        return (yield from self._get(KeyList, "/keys")).items

    @operation
    def revoke_key(self, key_id: str) -> Steps[None]:
        yield from self._send(Call("DELETE", route("keys", key_id), repeatable=True))

    @operation
    def sign_in_link(self) -> Steps[SignInLink]:
        """An address that signs a browser in to the console as this key, once."""
        return self._ask(Call("POST", "/sign-in-links"), SignInLink)
