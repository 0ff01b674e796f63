-- A revision is one transaction's changes to the rules, however they were made.
CREATE TABLE rategate.revisions (
    revision bigint PRIMARY KEY,
    at       timestamptz NOT NULL DEFAULT now(),
    -- What the writer says, with SET rategate.author. `role` is who logged in.
    author   text NOT NULL,
    role     text NOT NULL DEFAULT session_user,
    xact     xid8 NOT NULL DEFAULT pg_current_xact_id()
);

-- NULL where the rule did not exist.
CREATE TABLE rategate.changes (
    revision bigint NOT NULL,
    domain   text COLLATE "C" NOT NULL,
    name     text COLLATE "C" NOT NULL,
    before   jsonb,
    after    jsonb,
    PRIMARY KEY (revision, domain, name)
);
CREATE INDEX ON rategate.changes (name, revision);

-- Writers hold the row of rategate.state by now, so revisions are numbered in the order of commit.
CREATE FUNCTION rategate.record_changes() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET intervalstyle = iso_8601 SET timezone = 'UTC' SET jit = off AS $$
DECLARE
    this bigint;
    as_json constant text := $json$ jsonb_strip_nulls(
        to_jsonb(r) || jsonb_build_object('period', justify_hours(r.period))) $json$;
    gone constant text := CASE TG_OP WHEN 'TRUNCATE' THEN 'rategate.rules' ELSE 'old_rows' END;
    touched constant text := CASE WHEN TG_OP IN ('INSERT', 'UPDATE') THEN 'new_rows' ELSE gone END;
BEGIN
    SELECT revision INTO this
    FROM (SELECT * FROM rategate.revisions ORDER BY revision DESC LIMIT 1) AS latest
    WHERE xact = pg_current_xact_id() AND at = now();
    IF NOT FOUND THEN
        INSERT INTO rategate.revisions (revision, author)
        SELECT coalesce(max(revision), 0) + 1,
               coalesce(nullif(current_setting('rategate.author', true), ''), session_user)
        FROM rategate.revisions
        RETURNING revision INTO this;
    END IF;

    IF TG_OP <> 'INSERT' THEN
        EXECUTE format('INSERT INTO rategate.changes SELECT $1, domain, name, %s, NULL FROM %s r
            ON CONFLICT (revision, domain, name) DO UPDATE SET after = NULL', as_json, gone)
        USING this;
    END IF;
    IF TG_OP IN ('INSERT', 'UPDATE') THEN
        EXECUTE format('INSERT INTO rategate.changes SELECT $1, domain, name, NULL, %s FROM new_rows r
            ON CONFLICT (revision, domain, name) DO UPDATE SET after = excluded.after', as_json)
        USING this;
    END IF;

    -- A rule that ends as it began has not changed. The lookup by key keeps a transaction of many
    -- statements from reading all its changes for each.
    EXECUTE format('DELETE FROM rategate.changes WHERE ctid = ANY (ARRAY(
        SELECT c.ctid FROM %s r, LATERAL (
            SELECT ctid FROM rategate.changes
            WHERE (revision, domain, name) = ($1, r.domain, r.name)
              AND before IS NOT DISTINCT FROM after
            LIMIT 1) c))', touched)
    USING this;
    DELETE FROM rategate.revisions
    WHERE revision = this AND (SELECT max(revision) FROM rategate.changes) IS DISTINCT FROM this;
    RETURN NULL;
END $$;

CREATE TRIGGER record_insert AFTER INSERT ON rategate.rules
REFERENCING NEW TABLE AS new_rows
FOR EACH STATEMENT EXECUTE FUNCTION rategate.record_changes();

CREATE TRIGGER record_update AFTER UPDATE ON rategate.rules
REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows
FOR EACH STATEMENT EXECUTE FUNCTION rategate.record_changes();

CREATE TRIGGER record_delete AFTER DELETE ON rategate.rules
REFERENCING OLD TABLE AS old_rows
FOR EACH STATEMENT EXECUTE FUNCTION rategate.record_changes();

-- Triggers fire by name, so this one follows announce_change.
CREATE TRIGGER record_truncate BEFORE TRUNCATE ON rategate.rules
FOR EACH STATEMENT EXECUTE FUNCTION rategate.record_changes();
