-- Restoring a dump from before this migration leaves its objects in place, and it then runs again.

-- A descriptor that has the entry `entry` with this `value` gains the entries in `adds`.
CREATE TABLE IF NOT EXISTS rategate.callers (
    domain     text COLLATE "C" NOT NULL DEFAULT 'default',
    entry      text COLLATE "C" NOT NULL,
    -- Exact text, an address or range, or sha256:HEX.
    value      text COLLATE "C" NOT NULL,
    adds       text[] NOT NULL,
    expires_at timestamptz,

    PRIMARY KEY (domain, entry, value),

    -- Postgres shows the name of the constraint that a row breaks, so each says what to do.
    CONSTRAINT domain_must_be_1_to_512_bytes_without_control_characters
        CHECK (octet_length(domain) BETWEEN 1 AND 512 AND domain !~ '[\x01-\x1f\x7f]'),
    CONSTRAINT entry_must_be_a_key_of_1_to_256_bytes
        CHECK (octet_length(entry) BETWEEN 1 AND 256 AND entry !~ '[=\x01-\x1f\x7f]'
               AND entry = btrim(entry) AND NOT starts_with(entry, 'rategate.')),
    CONSTRAINT value_must_be_1_to_1024_bytes_without_control_characters
        CHECK (octet_length(value) BETWEEN 1 AND 1024 AND value !~ '[\x01-\x1f\x7f]'),
    CONSTRAINT sha256_must_be_followed_by_64_hex_digits
        CHECK (NOT starts_with(value, 'sha256:')
               OR (octet_length(value) = 71 AND value ~ '^sha256:[0-9A-Fa-f]+$')),
    CONSTRAINT adds_must_be_a_flat_list_of_at_most_32_items_and_4096_bytes
        CHECK (CASE WHEN array_ndims(adds) > 1 OR array_lower(adds, 1) <> 1 THEN false
               ELSE cardinality(adds) <= 32 AND octet_length(array_to_string(adds, '')) <= 4096 END),
    CONSTRAINT each_item_of_adds_must_be_key_equals_value
        CHECK (cardinality(adds) = 0 OR array_to_string(adds, E'\n', '') COLLATE "C" || E'\n'
               ~ '^([^=\x01-\x1f\x7f]+=[^\x01-\x1f\x7f]*\n)+$'),
    CONSTRAINT expires_at_must_be_a_date_from_1970_to_9998
        CHECK (expires_at BETWEEN '1970-01-01Z' AND '9998-12-31Z')
);

-- What stands for a row's value in the change log, in replicas and in their logs.
CREATE OR REPLACE FUNCTION rategate.caller_digest(value text) RETURNS bytea
LANGUAGE sql IMMUTABLE PARALLEL SAFE AS $$
    SELECT CASE WHEN starts_with(value, 'sha256:') THEN decode(substr(value, 8), 'hex')
           ELSE sha256(convert_to(value, 'UTF8')) END
$$;
GRANT EXECUTE ON FUNCTION rategate.caller_digest TO PUBLIC;
CREATE INDEX IF NOT EXISTS callers_by_digest ON rategate.callers (rategate.caller_digest(value));

-- The last 100,000 changes, so that a replica reads only the rows that they name. Writers only add
-- to it, and so wait for nobody. A row with no `digest` and no `pruned` says to read all callers.
DROP TABLE IF EXISTS rategate.caller_changes;
CREATE TABLE rategate.caller_changes (
    id     bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    domain text,
    entry  text,
    digest bytea,
    -- The changes that were deleted. A replica that has not seen one of them reads all callers.
    pruned bigint[]
);
-- So that a subscriber's ids differ from any that it receives from its publisher.
SELECT setval(pg_get_serial_sequence('rategate.caller_changes', 'id'), 1 + (random() * 1e18)::bigint);

-- It runs as its owner, so that a role that edits callers needs rights on that table alone.
CREATE OR REPLACE FUNCTION rategate.log_caller_changes() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off AS $$
DECLARE
    -- A transaction that changes more rows than this is logged as one change to all of them.
    most constant int := 10000;
    logged int := coalesce(nullif(current_setting('rategate.callers_logged', true), ''), '0');
    changed rategate.caller_changes[] := '{}';
    prune_at bigint;
BEGIN
    IF logged > most THEN
        RETURN NULL;
    ELSIF TG_LEVEL = 'ROW' THEN
        changed := ARRAY(SELECT (NULL, domain, entry, rategate.caller_digest(value), NULL)::rategate.caller_changes
            FROM (SELECT OLD.domain, OLD.entry, OLD.value UNION SELECT NEW.domain, NEW.entry, NEW.value)
                AS r (domain, entry, value)
            WHERE value IS NOT NULL);
    END IF;
    IF TG_LEVEL = 'STATEMENT' AND TG_OP IN ('UPDATE', 'DELETE') THEN
        changed := ARRAY(SELECT (NULL, domain, entry, rategate.caller_digest(value), NULL)::rategate.caller_changes
            FROM old_rows LIMIT most + 1);
    END IF;
    IF TG_LEVEL = 'STATEMENT' AND TG_OP IN ('INSERT', 'UPDATE') THEN
        changed := ARRAY(SELECT DISTINCT c FROM unnest(changed || ARRAY(
            SELECT (NULL, domain, entry, rategate.caller_digest(value), NULL)::rategate.caller_changes
            FROM new_rows LIMIT most + 1)) AS c);
    END IF;

    logged := logged + CASE TG_OP WHEN 'TRUNCATE' THEN most + 1 ELSE cardinality(changed) END;
    PERFORM set_config('rategate.callers_logged', logged::text, true);
    IF logged > most THEN
        changed := ARRAY[(NULL, NULL, NULL, NULL, NULL)::rategate.caller_changes];
    ELSIF changed = '{}' THEN
        RETURN NULL;
    END IF;
    WITH added AS (
        INSERT INTO rategate.caller_changes (domain, entry, digest)
        SELECT domain, entry, digest FROM unnest(changed) RETURNING id)
    SELECT max(id) INTO prune_at FROM added WHERE id % 1024 = 0;
    NOTIFY rategate_callers;

    IF prune_at IS NOT NULL THEN
        BEGIN
            WITH gone AS (
                DELETE FROM rategate.caller_changes WHERE id = ANY (ARRAY(
                    SELECT id FROM rategate.caller_changes WHERE id < prune_at - 100000 FOR UPDATE SKIP LOCKED))
                RETURNING id)
            INSERT INTO rategate.caller_changes (pruned) SELECT array_agg(id) FROM gone HAVING count(*) > 0;
        -- Another writer has pruned since this one's snapshot.
        EXCEPTION WHEN serialization_failure THEN NULL;
        END;
    END IF;
    RETURN NULL;
END $$;

DROP TRIGGER IF EXISTS log_insert ON rategate.callers;
CREATE TRIGGER log_insert AFTER INSERT ON rategate.callers
REFERENCING NEW TABLE AS new_rows
FOR EACH STATEMENT EXECUTE FUNCTION rategate.log_caller_changes();

DROP TRIGGER IF EXISTS log_update ON rategate.callers;
CREATE TRIGGER log_update AFTER UPDATE ON rategate.callers
REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows
FOR EACH STATEMENT EXECUTE FUNCTION rategate.log_caller_changes();

DROP TRIGGER IF EXISTS log_delete ON rategate.callers;
CREATE TRIGGER log_delete AFTER DELETE ON rategate.callers
REFERENCING OLD TABLE AS old_rows
FOR EACH STATEMENT EXECUTE FUNCTION rategate.log_caller_changes();

-- Replicas see any TRUNCATE by the table's new file. This only tells them sooner.
DROP TRIGGER IF EXISTS log_truncate ON rategate.callers;
CREATE TRIGGER log_truncate AFTER TRUNCATE ON rategate.callers
FOR EACH STATEMENT EXECUTE FUNCTION rategate.log_caller_changes();

-- Ordinary triggers do not fire for logical replication, or under `session_replication_role = replica`.
DROP TRIGGER IF EXISTS log_replicated_row ON rategate.callers;
CREATE TRIGGER log_replicated_row AFTER INSERT OR UPDATE OR DELETE ON rategate.callers
FOR EACH ROW EXECUTE FUNCTION rategate.log_caller_changes();
ALTER TABLE rategate.callers ENABLE REPLICA TRIGGER log_replicated_row;
