-- A NULL takes the field's default or, in an override, the value of the rule at the root.
CREATE TABLE rategate.rules (
    domain     text COLLATE "C" NOT NULL DEFAULT 'default',
    name       text COLLATE "C" NOT NULL,
    match      text[] NOT NULL,
    rate       bigint,
    period     interval,
    burst      bigint,
    cost       bigint,
    algorithm  text,
    per        text[],
    overrides  text,
    mode       text NOT NULL DEFAULT 'enforce',
    unlimited  boolean NOT NULL DEFAULT false,
    overdraft  boolean,
    on_failure text,
    expires_at timestamptz,

    PRIMARY KEY (domain, name),

    -- Postgres shows the name of the constraint that a row breaks, so each says what to do.
    CONSTRAINT domain_must_be_1_to_512_bytes_without_control_characters
        CHECK (octet_length(domain) BETWEEN 1 AND 512 AND domain !~ '[\x01-\x1f\x7f]'),
    CONSTRAINT name_must_be_1_to_128_letters_digits_or_simple_punctuation
        CHECK (length(name) <= 128 AND name ~ '^[A-Za-z0-9_.:/@+-]+$'),
    CONSTRAINT match_must_be_a_flat_list_of_at_most_64_terms
        CHECK (CASE WHEN array_ndims(match) > 1 OR array_lower(match, 1) <> 1 THEN false
               ELSE cardinality(match) <= 64 AND ('' <> ALL (match)) IS TRUE END),
    CONSTRAINT per_must_be_a_flat_list_of_at_most_64_keys
        CHECK (CASE WHEN per IS NULL THEN true
               WHEN array_ndims(per) > 1 OR array_lower(per, 1) <> 1 THEN false
               ELSE cardinality(per) <= 64 AND ('' <> ALL (per)) IS TRUE END),
    CONSTRAINT rate_is_required_unless_unlimited
        CHECK (unlimited OR rate IS NOT NULL),
    CONSTRAINT unlimited_rule_cannot_have_rate_or_burst
        CHECK (NOT unlimited OR (rate IS NULL AND burst IS NULL)),
    CONSTRAINT rate_must_be_0_to_10_pow_12 CHECK (rate BETWEEN 0 AND 1000000000000),
    CONSTRAINT burst_must_be_0_to_10_pow_12 CHECK (burst BETWEEN 0 AND 1000000000000),
    CONSTRAINT cost_must_be_0_to_10_pow_12 CHECK (cost BETWEEN 0 AND 1000000000000),
    CONSTRAINT period_must_be_1_ms_to_a_year
        CHECK (period BETWEEN interval '1 millisecond' AND interval '366 days'),
    CONSTRAINT period_cannot_mix_months_with_shorter_units
        CHECK (date_trunc('month', period) IN (period, interval '0')),
    CONSTRAINT algorithm_must_be_token_bucket_fixed_window_or_sliding_window
        CHECK (algorithm IN ('token_bucket', 'fixed_window', 'sliding_window')),
    CONSTRAINT burst_applies_only_to_token_bucket
        CHECK (algorithm = 'token_bucket' OR rate = 0 OR burst IN (0, rate) OR algorithm IS NULL),
    CONSTRAINT burst_must_refill_within_ten_years
        CHECK (rate <= 0 OR (period IS NULL AND overrides IS NOT NULL)
               OR burst * extract(epoch FROM coalesce(period, interval '1 second'))::numeric
                  <= rate::numeric * 3653 * 86400),
    CONSTRAINT rule_cannot_override_itself CHECK (overrides <> name),
    CONSTRAINT mode_must_be_enforce_shadow_or_off CHECK (mode IN ('enforce', 'shadow', 'off')),
    CONSTRAINT on_failure_must_be_local_allow_deny_or_error
        CHECK (on_failure IN ('local', 'allow', 'deny', 'error')),
    CONSTRAINT expires_at_must_be_a_date_from_1970_to_9998
        CHECK (expires_at BETWEEN '1970-01-01Z' AND '9998-12-31Z')
);

-- One row, which replicas poll so that an unchanged refresh reads no rules. The stamp is random:
-- a counter could come round again after a restore from a backup.
CREATE TABLE rategate.state (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    stamp    uuid NOT NULL DEFAULT gen_random_uuid(),
    -- The transaction that wrote it, so that one with many statements does so once.
    xact     xid8,
    at       timestamptz
);
INSERT INTO rategate.state DEFAULT VALUES;

-- It runs as its owner, so that a role that edits rules needs rights on that table alone.
CREATE FUNCTION rategate.announce_change() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    UPDATE rategate.state SET stamp = gen_random_uuid(), xact = pg_current_xact_id(), at = now()
    WHERE (xact, at) IS DISTINCT FROM (pg_current_xact_id(), now());
    NOTIFY rategate_rules;
    RETURN NULL;
END $$;

-- BEFORE, so that writers queue on the one row before they lock any rule, and cannot deadlock.
CREATE TRIGGER announce_change BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON rategate.rules
FOR EACH STATEMENT EXECUTE FUNCTION rategate.announce_change();
