"""Verifying and exporting the audit trail."""

from tempfile import TemporaryFile
from typing import BinaryIO

from whyphi.audit.bundles import BundleWriter
from whyphi.audit.verification import Walk, plan_walk
from whyphi.jobs import views
from whyphi.records import acts
from whyphi.schemas.audit import (
    ActPage,
    Checkpoint,
    ExportRequest,
    Verification,
    VerificationRequest,
)
from whyphi.schemas.errors import NotFound
from whyphi.schemas.jobs import Job
from whyphi.schemas.keys import Caller
from whyphi.schemas.records import Paging
from whyphi.service.core import Service, use_case

MOST_RECORDS_INLINE = 250_000  # about five seconds


@use_case("audit", "long")
def verify(
    service: Service, caller: Caller, request: VerificationRequest, *, prefer_job: bool = False
) -> Verification | Job:
    """A job if the span is large, or if the caller prefers one."""
    database, keys = service.database, service.sealer.public_keys
    state = plan_walk(database, keys, request, service.settings.data_dir)
    if not prefer_job and state.total <= MOST_RECORDS_INLINE:
        return Walk(database, service.hasher, keys, state).run()
    job = views.find(database, service.verifier.submit(caller, state), caller)
    return Job(**views.describe(database, job, with_result=False))


@use_case("audit")
def take_checkpoint(service: Service, caller: Caller) -> Checkpoint:
    """Return a signed checkpoint that covers every record committed before this call."""
    seal = service.sealer.seal_pending()
    if seal is None:
        raise NotFound("Nothing has been recorded yet.")
    return Checkpoint(
        checkpoint=str(seal.mark()),
        seal=seal.number,
        sealed_at=seal.sealed_at,
        public_key=seal.public_key.hex(),
    )


@use_case("audit")
def list_acts(service: Service, caller: Caller, paging: Paging) -> ActPage:
    with service.database.read() as connection:
        return acts.list_acts(connection, caller, paging)


@use_case("audit", "long")
def export(service: Service, caller: Caller, request: ExportRequest) -> BinaryIO:
    """A bundle, as a file that the caller closes. The export is recorded before it is returned."""
    if request.model is not None:
        caller.require_model(request.model)
    file = TemporaryFile()  # noqa: SIM115
    try:
        writer = BundleWriter(service.database, service.hasher, service.sealer)
        positions = writer.write(file, request, caller)
        scope = request.model_dump(mode="json", exclude_none=True)
        by = [key for key in ("decision_id", "subject_id") if scope.pop(key, None)]
        with service.database.write() as connection:
            acts.record_act(
                connection,
                caller,
                "records.exported",
                request.model,
                by=by or ["period"],
                scope=scope,
                records=len(positions),
                positions=positions if by else None,
            )
    except BaseException:
        file.close()
        raise
    return file
