"""The migration that counts the failed rows of earlier jobs."""

from contextlib import closing

from alembic import command
from sqlalchemy import insert, select, text

from whyphi.store import ids
from whyphi.store.database import Database
from whyphi.store.tables import jobs, records
from whyphi.store.upgrade import _config, upgrade

_OLD_JOB = text(
    "INSERT INTO jobs (id, kind, caller, model, label, status, rows, rows_done, unit, done, total,"
    " epoch, lease_until) VALUES (:id, 'batch', 'admin', 'm', '{}', 'succeeded', 3, 3, 'rows', 3,"
    " 3, 0, 0)"
)


def test_each_earlier_job_gets_its_own_count(tmp_path, database_url):
    kinds = {
        ids.new_id(): ["failure", "explanation", "mismatch"],
        ids.new_id(): ["explanation"] * 3,
        ids.new_id(): ["failure"] * 3,
    }
    with closing(Database(tmp_path, database_url)) as database:
        with database.write() as connection:
            config = _config()
            config.attributes["connection"] = connection
            command.upgrade(config, "2")
            for job, rows in kinds.items():
                connection.execute(_OLD_JOB, {"id": job})
                for place, kind in enumerate(rows):
                    row = {"id": ids.row_id(job, place), "kind": kind}
                    connection.execute(
                        insert(records).values(**row, caller="admin", payload_hash=b"")
                    )
        upgrade(database)
        with database.read() as connection:
            counts = dict(connection.execute(select(jobs.c.id, jobs.c.rows_failed)).all())
    assert [counts[job] for job in kinds] == [2, 0, 3]
