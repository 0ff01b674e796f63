-- Restoring a dump from before this migration leaves its table in place, and it then runs again.

-- Resets and grants. They change no rule, so they are not revisions, and cannot be rolled back.
CREATE TABLE IF NOT EXISTS rategate.adjustments (
    -- Random, so that no restore or replication can make two collide.
    id     uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    at     timestamptz NOT NULL DEFAULT now(),
    author text NOT NULL,
    -- `reset` or `grant`.
    action text NOT NULL,
    -- NULL, and no rules, for a bucket that the replica knew only by its digest.
    domain text,
    rules  text[] NOT NULL,
    -- The call's entries, with a short digest for each value that may be an API key.
    caller text NOT NULL,
    -- Of a grant.
    amount bigint
);
CREATE INDEX IF NOT EXISTS adjustments_by_time ON rategate.adjustments (at);
