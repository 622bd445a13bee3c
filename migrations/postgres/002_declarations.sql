-- A dispatch locks `jobs` before `ready`. The same order here prevents a deadlock with one.
LOCK TABLE @jobs;

-- A publication needs a replica identity to delete from a table, and `ready` has no primary key.
ALTER TABLE @ready REPLICA IDENTITY FULL;

-- `explicit_queue` is 1 if the producer specified the queue, so a change of its handler's route does
-- not move the job. `branch` duplicates the workflow branch in `settings`, in case that is corrupt.
ALTER TABLE @jobs ADD COLUMN explicit_queue bigint, ADD COLUMN branch text;

-- The policy and schedules that each process declared, ordered by `id`. `holder` is the lock token of
-- its instance. `expires_at` is the time it was last seen or, if it has no instance, the time until
-- which it is considered live.
CREATE TABLE @declarations (
    id         bigint PRIMARY KEY,
    expires_at bigint NOT NULL,
    holder     text NOT NULL,
    document   text NOT NULL
);

DELETE FROM @receipts AS receipt WHERE NOT EXISTS (SELECT 1 FROM @jobs WHERE id = receipt.job_id);

-- A receipt whose `size` is not 1 is a block: it maps 64 consecutive rows to 64 consecutive jobs,
-- from a job id that is a multiple of 64.
ALTER TABLE @receipts ADD COLUMN size bigint NOT NULL DEFAULT 1;

-- The time from which inserts into the inbox notify, for 60 s. A listener keeps it in the recent
-- past. Transactions that notify commit serially, so a supervisor that reads the inbox continuously
-- keeps it in the future. A sequence is outside transactions, so it causes no serialization failure.
CREATE SEQUENCE @notify_from;

-- It runs as its owner, so that a producer needs no further privilege. A transaction that has
-- notified cannot be prepared, so it never notifies on a server that allows two-phase commit.
CREATE FUNCTION @notify_inbox() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF date_part('epoch', clock_timestamp()) - (SELECT last_value FROM @notify_from) / 1e6::float8
            BETWEEN 0 AND 60
        AND current_setting('max_prepared_transactions') = '0'
    THEN
        NOTIFY {channel}, 'inbox';
    END IF;
    RETURN NULL;
END
$$;
CREATE TRIGGER notify_inbox AFTER INSERT ON @inbox EXECUTE FUNCTION @notify_inbox();

-- Enqueues jobs that are due and have no key, expiry or limit, in one round trip. `enqueued_at` is
-- NULL if the policy has changed.
--
-- If `row_ids` is not empty, each job replaces that inbox row. Its id is 0, and it is not enqueued,
-- if another transaction has deleted, changed or locked the row, or is admitting rows.
--
-- With a `claimant`, the jobs go to a claim instead of `ready`. They must then share one queue.
CREATE FUNCTION @enqueue(
    policy_version bigint, queues text[], priorities bigint[], handlers text[], overrides text[],
    payloads text[], explicit_flags bigint[], row_ids bigint[], row_versions text[],
    claimant bigint, claim_number bigint, should_notify bigint, span_size bigint, span_ttl bigint,
    OUT enqueued_at bigint, OUT job_ids bigint[]
)
LANGUAGE plpgsql AS $$
DECLARE
    is_admission boolean := cardinality(row_ids) > 0;
    has_lock boolean;
    deleted_ids bigint[];
    new_ids bigint[];
BEGIN
    IF is_admission THEN
        -- The claimant's pool cannot claim meanwhile, so a lock on the table must not block it.
        SET LOCAL lock_timeout = '250ms';
        PERFORM FROM @locks WHERE name = 'inbox' FOR UPDATE SKIP LOCKED;
        has_lock := FOUND;
    END IF;
    IF policy_version <> (SELECT version FROM @policy WHERE id = 1) THEN
        RETURN;
    END IF;
    enqueued_at := {now};
    IF has_lock THEN
        WITH deleted AS (
            DELETE FROM @inbox WHERE ctid = ANY (ARRAY(
                SELECT ctid FROM @inbox WHERE id = ANY (row_ids) AND xmin::text = ANY (row_versions)
                FOR UPDATE SKIP LOCKED))
            RETURNING id)
        SELECT array_agg(id) INTO deleted_ids FROM deleted;
    END IF;
    job_ids := array_fill(0::bigint, ARRAY[cardinality(queues)]);
    FOR ordinal IN 1..cardinality(queues) LOOP
        IF NOT is_admission OR row_ids[ordinal] = ANY (deleted_ids) THEN
            job_ids[ordinal] := nextval('@job_ids');
        END IF;
    END LOOP;
    new_ids := array_remove(job_ids, 0);
    IF cardinality(new_ids) = 0 THEN
        RETURN;
    END IF;

    INSERT INTO @jobs (id, priority, created_at, run_at, queue, handler, settings, payload, explicit_queue)
    SELECT id, priority, enqueued_at, enqueued_at, queue, handler, nullif(settings, ''), payload, nullif(is_explicit, 0)
    FROM unnest(job_ids, priorities, queues, handlers, overrides, payloads, explicit_flags)
        AS job (id, priority, queue, handler, settings, payload, is_explicit)
    WHERE id > 0;
    IF is_admission THEN
        INSERT INTO @receipts (id, job_id)
        SELECT * FROM unnest(row_ids, job_ids) AS receipt (id, job_id) WHERE job_id > 0
        ON CONFLICT (id) DO UPDATE SET job_id = excluded.job_id, size = 1;
    END IF;
    INSERT INTO @spans (span, shard, handler, queue, check_at)
    SELECT span, pg_backend_pid() % 64, handler, queue, enqueued_at + span_ttl
    FROM (SELECT DISTINCT id / span_size AS span, handler, queue
          FROM unnest(job_ids, handlers, queues) AS job (id, handler, queue) WHERE id > 0) AS entry
    ON CONFLICT DO NOTHING;

    IF claimant IS NOT NULL THEN
        INSERT INTO @claims VALUES (claimant, claim_number, enqueued_at, array_to_string(new_ids, ','));
        INSERT INTO @counts AS counts (queue, shard, processing)
        VALUES (queues[1], pg_backend_pid() % 64, cardinality(new_ids))
        ON CONFLICT (queue, shard) DO UPDATE SET processing = counts.processing + excluded.processing;
        RETURN;
    END IF;
    INSERT INTO @ready (job_id, tier, retry, queue)
    SELECT id, -priority, 0, queue FROM unnest(job_ids, priorities, queues) AS job (id, priority, queue)
    WHERE id > 0;
    INSERT INTO @counts AS counts (queue, shard, pending)
    SELECT queue COLLATE "C", pg_backend_pid() % 64, count(*)
    FROM unnest(job_ids, queues) AS job (id, queue) WHERE id > 0 GROUP BY 1 ORDER BY 1
    ON CONFLICT (queue, shard) DO UPDATE SET pending = counts.pending + excluded.pending;
    IF should_notify = 1 THEN
        NOTIFY {channel};
    END IF;
END
$$;
INSERT INTO @locks VALUES ('inbox', 0) ON CONFLICT DO NOTHING;
