-- A descriptor that has the entry `entry` with this `value` gains the entries in `adds`.
CREATE TABLE rategate.callers (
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
