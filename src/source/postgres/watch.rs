//! Reads the rules on the timer and, sooner, on NOTIFY.

use std::time::{Duration, Instant};

use foldhash::HashSet;
use sqlx::postgres::{PgListener, PgPoolOptions};
use sqlx::{Acquire, PgConnection, query_as, raw_sql};

use super::database::{CONNECT_TIMEOUT, Database, WORK_TIMEOUT, migrate_and_close, within};
use super::error::DatabaseError;
use super::schema::IfMissing;
use super::{last_good, row, schema};
use crate::source::{RuleKey, SourceHandle};

const CHANNEL: &str = "rategate_rules";
const POLL_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// One snapshot for the whole refresh. The lock keeps a restore from replacing the table meanwhile.
const BEGIN: &str = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; \
    LOCK rategate.rules IN ACCESS SHARE MODE";

/// A text that changes whenever the rules do, and whether nothing has ever been written.
///
/// The triggers keep `stamp`, but miss a change of the columns, and any write while they are
/// disabled. So the text also holds the column names and the triggers' row versions. While the
/// triggers are not as the migrations set them, it covers the row version of every rule too.
const STAMP: &str = "SELECT stamp || concat( \
        (SELECT array_agg(attname ORDER BY attnum) FROM pg_attribute \
            WHERE attrelid = 'rategate.rules'::regclass), \
        coalesce( \
            (SELECT string_agg(xmin::text, ' ' ORDER BY tgname) FROM pg_trigger \
                WHERE tgrelid = 'rategate.rules'::regclass AND (tgname, tgenabled) IN \
                    (('announce_change', 'A'), ('announce_replicated_row', 'R')) \
                HAVING count(*) = 2), \
            (SELECT sum(hashtextextended(concat(xmin, ctid), 0))::text FROM rategate.rules))), \
        xact IS NULL \
    FROM rategate.state";

/// Keeps the catalog up to date, and never returns. While Postgres cannot be reached, the last
/// good rules serve.
pub async fn watch(database: Database, source: SourceHandle, interval: Duration) {
    let mut reader = Reader {
        source,
        stamp: None,
        has_rules: false,
        searched: HashSet::default(),
    };
    loop {
        match reader.follow(&database, interval).await {
            // `NoSchema` advises a migration, which would make a restore in progress fail.
            Err(DatabaseError::NoSchema) => reader.source.failed(&DatabaseError::Incomplete),
            Err(error) => reader.source.failed(&error),
            Ok(()) => {}
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

struct Reader {
    source: SourceHandle,
    /// The stamp of the rules that were loaded last.
    stamp: Option<String>,
    has_rules: bool,
    /// The rules that the last load looked up in the history.
    searched: HashSet<RuleKey>,
}

impl Reader {
    /// One connection both listens and polls, so each poll proves that the listener is alive.
    /// Returns once that connection is lost.
    async fn follow(
        &mut self,
        database: &Database,
        interval: Duration,
    ) -> Result<(), DatabaseError> {
        // This also shows why Postgres cannot be reached, which the pool would hide.
        let (connection, host) = database.reach().await?;
        let if_missing = match self.stamp {
            None => IfMissing::Create,
            Some(_) => IfMissing::Fail,
        };
        if migrate_and_close(connection, if_missing).await? {
            tracing::info!("migrated the schema `rategate`");
        }

        let pool = PgPoolOptions::new().max_connections(1);
        let pool = pool.connect_lazy_with(host);
        let mut listener = within(CONNECT_TIMEOUT, PgListener::connect_with(&pool)).await?;
        listener.eager_reconnect(false);
        match within(POLL_TIMEOUT, listener.listen(CHANNEL)).await {
            // A standby cannot listen. The timer still works.
            Err(DatabaseError::Sql(sqlx::Error::Database(error))) => {
                tracing::warn!(%error, "cannot LISTEN; reading rules on the timer alone");
            }
            listening => listening?,
        }

        loop {
            self.source.rested().await;
            while listener.next_buffered().is_some() {}
            let mut transaction = within(POLL_TIMEOUT, listener.begin()).await?;
            self.refresh(&mut transaction).await?;
            within(POLL_TIMEOUT, transaction.commit()).await?;
            tokio::select! {
                notified = listener.try_recv() => if notified?.is_none() {
                    return Ok(());
                },
                () = self.source.hurried() => {}
                () = tokio::time::sleep(interval) => {}
            }
        }
    }

    async fn refresh(&mut self, connection: &mut PgConnection) -> Result<(), DatabaseError> {
        let poll = async {
            raw_sql(BEGIN).execute(&mut *connection).await?;
            schema::expect_data(connection).await?;
            let stamp = query_as(STAMP).persistent(false);
            let stamp = stamp.fetch_optional(&mut *connection).await?;
            stamp.ok_or(DatabaseError::Incomplete)
        };
        let (stamp, never_written): (String, bool) = within(POLL_TIMEOUT, poll).await?;
        if self.stamp.as_ref() == Some(&stamp) && self.source.wanted().is_subset(&self.searched) {
            self.source.unchanged();
            return Ok(());
        }
        let started = Instant::now();
        let rows = within(WORK_TIMEOUT, row::read_all(connection)).await?;
        let has_rules = !rows.definitions.is_empty() || !rows.unreadable.is_empty();
        // Nobody deleted the rules: a replica that started without the schema has created it anew.
        if never_written && self.has_rules && !has_rules {
            return Err(DatabaseError::Incomplete);
        }
        let loaded = last_good::loaded(connection, rows, &self.source).await?;
        (self.stamp, self.has_rules) = (Some(stamp), has_rules);
        self.searched.clone_from(&loaded.searched);
        self.source.loaded(loaded, started.elapsed());
        Ok(())
    }
}
