-- They are text, since either may be `$entry`. The service checks what they say.
ALTER TABLE rategate.rules
    ADD COLUMN time_zone text,
    ADD COLUMN starts_at text,
    ADD CONSTRAINT time_zone_and_starts_at_apply_only_to_windows
        CHECK (num_nonnulls(time_zone, starts_at) = 0 OR rate = 0 OR unlimited
               OR (algorithm IN ('fixed_window', 'sliding_window')) IS TRUE
               OR algorithm IS NULL AND overrides IS NOT NULL AND rate IS NOT NULL);
