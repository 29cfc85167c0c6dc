"""Let replicas append records side by side on PostgreSQL. SQLite is unchanged."""

from alembic import op

revision = "5"
down_revision = "4"

# `records.appending` calls this, and takes the same steps on SQLite. It is a function so that one
# round trip does it all, and so that each step sees what was committed while it waited for a lock.
# `store.postgresql` describes the locks.
_APPEND_RECORDS = """
CREATE FUNCTION append_records(
    ids text[], kinds text[], callers text[], models text[], versions int[], methods text[],
    payload_hashes bytea[], salts bytea[], payloads bytea[], decision_hashes bytea[],
    subject_hashes bytea[], derived_froms text[], idempotency_hashes bytea[],
    request_hashes bytea[],
    slots int[], parents text[],
    decisions bytea[], decision_models text[], assumed_firsts text[],
    batches text[], starts int[], stops int[], totals int[]
) RETURNS TABLE (obstacle text, place bigint, found_id text, found_payload bytea)
LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan
AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(131290597714025);  -- the writer's lock
    PERFORM pg_advisory_xact_lock(2003335507, slot) FROM unnest(slots) AS slot;

    RETURN QUERY
        SELECT 'erased', NULL::bigint, id::text, NULL::bytea FROM records
        WHERE id = ANY(parents) AND salt IS NULL
    UNION ALL
        SELECT 'stalled', NULL, batch, NULL FROM unnest(batches, starts) AS part (batch, start)
        WHERE start > 0 AND batch NOT IN (SELECT id FROM open_batches)
    UNION ALL
        SELECT 'first', wanted.number - 1, earliest.id::text, earliest.payload
        FROM unnest(decisions, decision_models, assumed_firsts) WITH ORDINALITY
            AS wanted (hash, model, assumed, number)
        LEFT JOIN LATERAL (
            -- Adding nothing to a column keeps the planner from preferring that column's index.
            SELECT id, payload FROM records
            WHERE decision_hash = wanted.hash AND records.model || '' = wanted.model
            AND kind = 'explanation' AND derived_from IS NULL
            ORDER BY position + 0 LIMIT 1
        ) AS earliest ON true
        WHERE earliest.id IS DISTINCT FROM wanted.assumed;
    IF FOUND THEN
        RETURN;
    END IF;

    FOR part IN 1 .. cardinality(batches) LOOP
        DELETE FROM open_batches WHERE id = batches[part];
        IF stops[part] < totals[part] THEN
            INSERT INTO open_batches VALUES (batches[part], stops[part]);
        END IF;
    END LOOP;

    -- The mark of an append in flight, taken before any position is.
    PERFORM pg_advisory_xact_lock(2003335489, mod(txid_current(), 2147483648)::int);
    INSERT INTO records (
        id, kind, caller, model, version, method, payload_hash, salt, payload, decision_hash,
        subject_hash, derived_from, idempotency_hash, request_hash
    ) SELECT * FROM unnest(
        ids, kinds, callers, models, versions, methods, payload_hashes, salts, payloads,
        decision_hashes, subject_hashes, derived_froms, idempotency_hashes, request_hashes
    );
END $$
"""

# An earlier release that is still running doesn't wait for appends in flight before it seals.
# A record that it passed over could never be sealed, so its seal is refused and it tries again.
_REFUSE_GAPS = """
CREATE FUNCTION refuse_a_seal_with_gaps() RETURNS trigger LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off
AS $$
DECLARE
    -- Null, so that nothing is checked, where a table is being copied in another order.
    previous_end bigint := CASE WHEN NEW.number = 1 THEN 0
        ELSE (SELECT last_position FROM seals WHERE number = NEW.number - 1) END;
BEGIN
    IF length(NEW.leaves) / 40 < (
        SELECT count(*) FROM records
        WHERE position > previous_end AND position <= NEW.last_position
    ) THEN
        RAISE check_violation USING MESSAGE = 'This seal leaves out a record';
    END IF;
    RETURN NEW;
END $$;
CREATE TRIGGER seals_have_no_gaps BEFORE INSERT ON seals
FOR EACH ROW EXECUTE FUNCTION refuse_a_seal_with_gaps()
"""


def upgrade() -> None:
    connection = op.get_bind()
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(_APPEND_RECORDS)
        connection.exec_driver_sql(_REFUSE_GAPS)
