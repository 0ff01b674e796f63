//! Follows `rategate.callers`: reads all rows once, and then those that the change log names.
//! It has a connection of its own, so that a long read or a writer's lock holds up no rule.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use futures_util::TryStreamExt;
use jiff::Timestamp;
use sqlx::postgres::PgRow;
use sqlx::{Connection, PgConnection, Row, query, query_as, query_scalar, raw_sql};
use tokio::time::{Instant, sleep_until};

use super::caller_log::Cursor;
use super::database::{CONNECT_TIMEOUT, Database, WORK_TIMEOUT, within};
use super::error::DatabaseError;
use super::listener::{Listener, POLL_TIMEOUT, pause_after};
use super::schema;
use crate::engine::callers::{CallerSpec, CallerTable, RowName};
use crate::source::catalog::MAX_LOGGED_REJECTIONS;
use crate::source::pacing::rest_after;
use crate::source::{LoadedRules, SourceHandle};

const CHANNEL: &str = "rategate_callers";
/// Lets a stream of changes share refreshes.
const SHORTEST_CYCLE: Duration = Duration::from_millis(50);

const NO_RIGHTS: &str = "serving without Postgres's callers, which this role may not read; to use \
    them, GRANT SELECT ON rategate.callers, rategate.caller_changes to it";
const ALTERED_TRIGGERS: &str = "the triggers of rategate.callers are not as they were made, so each \
    refresh scans the table; run ALTER TABLE rategate.callers ENABLE TRIGGER USER, \
    ENABLE REPLICA TRIGGER log_replicated_row";

/// It causes no error, which Postgres would log at each refresh.
const MAY_READ: &str = "SELECT has_table_privilege('rategate.callers', 'SELECT') \
    AND has_table_privilege('rategate.caller_changes', 'SELECT')";

/// The lock comes before the snapshot, to which a table that is truncated meanwhile would look
/// empty. Postgres gives up waiting before we do, or its waiting processes would pile up.
const BEGIN: &str = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SET LOCAL jit = off; \
    SET LOCAL lock_timeout = '4s'; LOCK rategate.callers IN ACCESS SHARE MODE";

/// The columns of `Stamp`.
const STAMP: &str = "SELECT 'rategate.callers'::regclass::bigint, \
    concat_ws(' ', pg_relation_filenode('rategate.callers'), \
        pg_relation_filenode('rategate.caller_changes'), extract(epoch FROM pg_postmaster_start_time()), \
        coalesce(triggers, (SELECT sum(hashtextextended(concat(xmin, ctid), 0))::text FROM rategate.callers))), \
    triggers IS NOT NULL \
    FROM (SELECT (SELECT string_agg(xmin::text, ' ' ORDER BY tgname) FROM pg_trigger \
        WHERE tgrelid = 'rategate.callers'::regclass AND (tgname, tgenabled) IN (('log_insert', 'O'), \
            ('log_update', 'O'), ('log_delete', 'O'), ('log_truncate', 'O'), ('log_replicated_row', 'R')) \
        HAVING count(*) = 5) AS triggers OFFSET 0) AS t";

const NEVER_WRITTEN: &str = "SELECT NOT EXISTS (SELECT FROM rategate.callers) \
    AND NOT EXISTS (SELECT FROM rategate.caller_changes)";

macro_rules! select_rows {
    ($condition:literal) => {
        concat!(
            "SELECT domain, entry, value, adds, (extract(epoch FROM expires_at) * 1000000)::bigint \
             FROM rategate.callers",
            $condition
        )
    };
}

/// While it stays the same, the change log names every row that changes.
#[derive(PartialEq)]
struct Stamp {
    table: i64,
    /// Changes with a TRUNCATE, with any change to the triggers, and if a pooler moves us to another
    /// server. While the triggers are altered, it covers the version of every row.
    text: String,
    has_triggers: bool,
}

struct Reader {
    source: SourceHandle,
    table: Arc<CallerTable>,
    /// `None` until the table has been read.
    stamp: Option<Stamp>,
    /// `None` when all rows must be read.
    cursor: Option<Cursor>,
    /// The end of the rest that follows a read of all rows.
    rest_ends: Instant,
    has_reported: bool,
}

/// Never returns.
pub(super) async fn watch(database: &Database, source: SourceHandle, interval: Duration) {
    let mut reader = Reader {
        source,
        table: Arc::default(),
        stamp: None,
        cursor: None,
        rest_ends: Instant::now(),
        has_reported: false,
    };
    loop {
        let ended = reader.follow(database, interval).await;
        // A crash or a failover may have lost changes that were seen, and may use their ids again.
        reader.cursor = None;
        pause_after(ended, &reader.source).await;
    }
}

impl Reader {
    /// Returns once its connection is lost.
    async fn follow(
        &mut self,
        database: &Database,
        interval: Duration,
    ) -> Result<(), DatabaseError> {
        let (connection, host) = database.reach().await?;
        within(CONNECT_TIMEOUT, connection.close()).await?;
        let mut listener = Listener::open(host, CHANNEL).await?;
        loop {
            let started = Instant::now();
            if self.stamp.is_none() && !may_read(&mut listener).await? {
                // A role that was set up before there were callers must go on serving.
                self.source.callers().set_warning(Some(NO_RIGHTS));
            } else {
                let mut transaction = listener.begin().await?;
                let is_current = self.refresh(&mut transaction).await?;
                within(POLL_TIMEOUT, transaction.commit()).await?;
                if !is_current {
                    sleep_until(self.rest_ends).await;
                    continue;
                }
            }
            match std::mem::replace(&mut self.has_reported, true) {
                true => self.source.unchanged(),
                false => self.source.loaded(LoadedRules::default(), Duration::ZERO),
            }
            if !listener
                .wait(self.source.callers().hurry.notified(), interval)
                .await?
            {
                return Ok(());
            }
            sleep_until(started + SHORTEST_CYCLE).await;
        }
    }

    /// False if all rows must be read, but the rest after the last such read is not over.
    async fn refresh(&mut self, connection: &mut PgConnection) -> Result<bool, DatabaseError> {
        let begin = async {
            raw_sql(BEGIN).execute(&mut *connection).await?;
            schema::expect_callers(connection).await
        };
        within(POLL_TIMEOUT, begin).await?;
        let stamp = query_as(STAMP)
            .persistent(false)
            .fetch_one(&mut *connection);
        let (table, text, has_triggers) = within(WORK_TIMEOUT, stamp).await?;
        let stamp = Stamp {
            table,
            text,
            has_triggers,
        };
        self.source
            .callers()
            .set_warning((!has_triggers).then_some(ALTERED_TRIGGERS));

        if let Some(mut cursor) = self.cursor.take()
            && self.stamp.as_ref() == Some(&stamp)
            && let Some(changed) = within(WORK_TIMEOUT, cursor.advance(connection)).await?
        {
            if !changed.is_empty() {
                let table = read(connection, &self.table, Some(&changed)).await?;
                self.publish(table).await;
            }
            self.cursor = Some(cursor);
        } else if Instant::now() < self.rest_ends {
            return Ok(false);
        } else {
            self.reload(connection, stamp).await?;
        }
        Ok(true)
    }

    async fn reload(
        &mut self,
        connection: &mut PgConnection,
        stamp: Stamp,
    ) -> Result<(), DatabaseError> {
        let started = Instant::now();
        // Nobody deleted the callers: a replica that started without the schema has created it anew.
        let is_new = self
            .stamp
            .as_ref()
            .is_some_and(|old| old.table != stamp.table);
        if is_new && self.table.count() > 0 && holds(connection, NEVER_WRITTEN).await? {
            return Err(DatabaseError::Incomplete);
        }
        let cursor = within(WORK_TIMEOUT, Cursor::at_end(connection)).await?;
        let table = read(connection, &CallerTable::default(), None).await?;
        let (count, rejected) = (table.count(), table.rejected_count());
        if count + rejected + self.table.count() > 0 {
            tracing::info!(count, rejected, "callers loaded");
        }
        self.publish(table).await;
        (self.stamp, self.cursor) = (Some(stamp), Some(cursor));
        self.rest_ends = Instant::now() + rest_after(started.elapsed());
        Ok(())
    }

    async fn publish(&mut self, table: CallerTable) {
        let callers = self.source.callers();
        let known = callers.problems(MAX_LOGGED_REJECTIONS);
        self.table = Arc::new(table);
        callers
            .change(|all| all.from_database = self.table.clone())
            .await;
        for problem in callers.problems(MAX_LOGGED_REJECTIONS) {
            if !known.contains(&problem) {
                tracing::error!("caller rejected, and it adds nothing: {problem}");
            }
        }
    }
}

async fn may_read(listener: &mut Listener) -> Result<bool, DatabaseError> {
    let mut transaction = listener.begin().await?;
    let may_read = holds(&mut transaction, MAY_READ).await?;
    within(POLL_TIMEOUT, transaction.commit()).await?;
    Ok(may_read)
}

async fn holds(connection: &mut PgConnection, sql: &'static str) -> Result<bool, DatabaseError> {
    within(
        POLL_TIMEOUT,
        query_scalar(sql).persistent(false).fetch_one(connection),
    )
    .await
}

/// A copy of `table` with these rows, or all rows, as Postgres has them.
async fn read(
    connection: &mut PgConnection,
    table: &CallerTable,
    only: Option<&HashSet<RowName>>,
) -> Result<CallerTable, DatabaseError> {
    let select = match only {
        None => query(select_rows!("")),
        Some(names) => {
            // Without statistics, as after a restore, the planner would scan for a long list.
            within(
                POLL_TIMEOUT,
                raw_sql("SET LOCAL enable_seqscan = off").execute(&mut *connection),
            )
            .await?;
            let digests: HashSet<_> = names.iter().map(|name| name.digest).collect();
            query(select_rows!(
                " WHERE rategate.caller_digest(value) = ANY ($1)"
            ))
            .bind(Vec::from_iter(digests))
        }
    };
    let mut edit = table.without(only.unwrap_or(&HashSet::default()));
    let mut rows = select.persistent(false).fetch(connection);
    // The timeout is on silence, since a large table on a busy replica may take any time.
    while let Some(row) = within(WORK_TIMEOUT, rows.try_next()).await? {
        let spec = spec_of(&row)?;
        if only.is_none_or(|names| names.contains(&RowName::of(&spec))) {
            edit.insert(&spec);
        }
    }
    Ok(edit.finish())
}

fn spec_of(row: &PgRow) -> sqlx::Result<CallerSpec> {
    let expires_at: Option<i64> = row.try_get(4)?;
    Ok(CallerSpec {
        domain: row.try_get(0)?,
        entry: row.try_get(1)?,
        value: row.try_get(2)?,
        adds: row.try_get(3)?,
        expires_at: expires_at.and_then(|micros| Timestamp::from_microsecond(micros).ok()),
    })
}
