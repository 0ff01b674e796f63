ALTER TABLE rategate.rules
    ADD COLUMN unit text,
    ADD COLUMN lockout interval,
    DROP CONSTRAINT IF EXISTS algorithm_must_be_token_bucket_fixed_window_or_sliding_window,
    ADD CONSTRAINT algorithm_must_be_token_bucket_a_window_or_concurrency
        CHECK (algorithm IN ('token_bucket', 'fixed_window', 'sliding_window', 'concurrency')),
    ADD CONSTRAINT unit_must_be_a_name CHECK (unit ~ '^[A-Za-z0-9_.:/@+-]{1,128}$'),
    ADD CONSTRAINT rule_with_unit_cannot_have_cost CHECK (unit IS NULL OR cost IS NULL),
    ADD CONSTRAINT lockout_must_be_from_1ms_to_30_days CHECK (lockout BETWEEN '1ms' AND '30 days'),
    ADD CONSTRAINT concurrency_cannot_have_cost_overdraft_unit_or_lockout
        CHECK (algorithm <> 'concurrency' OR rate IS NULL OR num_nonnulls(cost, overdraft, unit, lockout) = 0),
    ADD CONSTRAINT override_without_rate_cannot_set_unit_or_lockout
        CHECK (unlimited OR rate IS NOT NULL OR num_nonnulls(unit, lockout) = 0);
