-- A revision is one transaction's changes to the rules, however they were made.
CREATE TABLE rategate.revisions (
    revision bigint PRIMARY KEY,
    at       timestamptz NOT NULL DEFAULT now(),
    -- What the writer says, with SET rategate.author. `role` is who logged in.
    author   text NOT NULL,
    role     text NOT NULL DEFAULT session_user,
    xact     xid8 NOT NULL DEFAULT pg_current_xact_id()
);

-- Not the table's own row type, which would stand in the way of altering the table.
CREATE TYPE rategate.rule AS (
    domain text, name text, match text[], rate bigint, period interval, burst bigint, cost bigint,
    algorithm text, per text[], overrides text, mode text, unlimited boolean, overdraft boolean,
    on_failure text, expires_at timestamptz
);

-- NULL where the rule did not exist.
CREATE TABLE rategate.changes (
    revision bigint NOT NULL,
    domain   text COLLATE "C" NOT NULL,
    name     text COLLATE "C" NOT NULL,
    before   rategate.rule,
    after    rategate.rule,
    PRIMARY KEY (revision, name, domain)
);

-- Writers hold the row of rategate.state by now, so revisions are numbered in the order of commit.
CREATE FUNCTION rategate.record_changes() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    this bigint;
    side constant text := '(SELECT domain, name, ROW(domain, name, match, rate, justify_hours(period),
        burst, cost, algorithm, per, overrides, mode, unlimited, overdraft, on_failure,
        expires_at)::rategate.rule AS rule FROM %s)';
    nothing constant text := 'rategate.rules WHERE false';
    -- `*<>` compares bytes. To `<>`, a month is the same as 30 days.
    made constant text := format(
        'SELECT $1, domain, name, o.rule, n.rule FROM %s o FULL JOIN %s n USING (domain, name)
         WHERE coalesce(o.rule *<> n.rule, true)',
        format(side, CASE TG_OP WHEN 'INSERT' THEN nothing WHEN 'TRUNCATE' THEN 'rategate.rules'
                     ELSE 'old_rows' END),
        format(side, CASE WHEN TG_OP IN ('INSERT', 'UPDATE') THEN 'new_rows' ELSE nothing END));
    undone tid[];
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
        EXECUTE 'INSERT INTO rategate.changes ' || made USING this;
    ELSE
        -- A later statement of the transaction. A rule that ends as it began has not changed.
        EXECUTE format(
            'WITH merged AS (
                 INSERT INTO rategate.changes %s
                 ON CONFLICT (revision, name, domain) DO UPDATE SET after = excluded.after
                 RETURNING ctid, before, after)
             SELECT array_agg(ctid) FROM merged WHERE before *= after OR num_nulls(before, after) = 2',
            made)
        INTO undone USING this;
        IF undone IS NOT NULL THEN
            DELETE FROM rategate.changes WHERE ctid = ANY (undone);
        END IF;
    END IF;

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
