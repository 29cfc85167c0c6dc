"""Removes the environments that no version needs any longer."""

from collections.abc import Iterator

from sqlalchemy import Connection, select

from whyphi.models.package.manifest import read_manifest
from whyphi.models.policy import ModelPolicy
from whyphi.models.runtimes.worker.environments import remove_unused
from whyphi.models.runtimes.worker.requirements import Requirements
from whyphi.registry.reading import list_models, read_model
from whyphi.schemas.registry import ModelVersion
from whyphi.store.blobs import get_blob
from whyphi.store.database import Database
from whyphi.store.tables import records


class EnvironmentSweeper:
    """A version needs its environment until it is retired and has no record left to replay."""

    def __init__(self, database: Database, policy: ModelPolicy) -> None:
        self._database, self._policy = database, policy
        self._by_package: dict[str, Requirements | None] = {}  # so that each is read once

    def sweep(self) -> None:
        remove_unused(self._needed(), self._policy)

    def _needed(self) -> Iterator[Requirements]:
        with self._database.read() as connection:
            models = [read_model(connection, each.name) for each in list_models(connection)]
        for version in (version for model in models for version in model.versions):
            if (package := version.package_sha256) not in self._by_package:
                manifest = read_manifest(get_blob(self._database, package))
                self._by_package[package] = manifest.requirements
            if requirements := self._by_package[package]:
                with self._database.read() as connection:
                    is_needed = version.retired_at is None or _has_records(connection, version)
                if is_needed:
                    yield requirements


def _has_records(connection: Connection, version: ModelVersion) -> bool:
    found = select(records.c.id).filter_by(model=version.name, version=version.version)
    unerased = found.where(records.c.salt.is_not(None), records.c.kind != "act")
    return connection.scalar(unerased.limit(1)) is not None
