-- Who was limited, by which rule and when. Only replicas that run with `--events postgres` write here.
-- Restoring a dump from before this migration leaves its objects in place, and it then runs again.
CREATE TABLE IF NOT EXISTS rategate.events (
    -- The replica chooses it, so that a write which is tried again adds nothing twice.
    id       text COLLATE "C" PRIMARY KEY,
    kind     text NOT NULL,
    first_at timestamptz NOT NULL,
    last_at  timestamptz NOT NULL,
    count    bigint NOT NULL,
    domain   text NOT NULL,
    rule     text NOT NULL,
    bucket   text COLLATE "C",
    caller   text[] NOT NULL,
    entries  text[] NOT NULL,
    used     bigint,
    capacity bigint,
    until    timestamptz,
    degraded boolean NOT NULL,
    replica  text NOT NULL,
    -- Of the entries, which a search finds by these even where their text is hidden, escaped or cut.
    digests  bigint[] NOT NULL
);
CREATE INDEX IF NOT EXISTS events_by_time ON rategate.events (last_at);
CREATE INDEX IF NOT EXISTS events_by_bucket ON rategate.events (bucket, last_at);
CREATE INDEX IF NOT EXISTS events_by_digest ON rategate.events USING gin (digests);
