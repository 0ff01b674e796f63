ALTER TABLE rategate.rules
    ADD COLUMN lease text,
    ADD CONSTRAINT lease_must_be_off_or_from_100ms_to_1m
        CHECK (CASE WHEN lower(btrim(lease)) = 'off' THEN true
                    ELSE lease ~* '^\s*[0-9.]+\s*[a-z]' AND lease::interval BETWEEN '100ms' AND '1m' END),
    ADD CONSTRAINT override_without_rate_cannot_set_lease
        CHECK (unlimited OR rate IS NOT NULL OR lease IS NULL);
