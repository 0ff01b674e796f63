//! Reads the rules on the timer and, sooner, on NOTIFY.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashSet;
use sqlx::{PgConnection, query_as, raw_sql};
use tokio::sync::SetOnce;

use super::database::{Database, WORK_TIMEOUT, migrate_and_close, within};
use super::error::DatabaseError;
use super::listener::{Listener, POLL_TIMEOUT, pause_after};
use super::schema::IfMissing;
use super::{caller_watch, last_good, row, schema};
use crate::source::{Catalog, RuleKey, SourceHandle};

const CHANNEL: &str = "rategate_rules";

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

/// Adds the database's rules and callers to the catalog's sources at once. The future keeps them up
/// to date, and never ends. While Postgres cannot be reached, the last good ones serve.
pub fn watch(
    database: Database,
    catalog: &Arc<Catalog>,
    interval: Duration,
) -> impl Future<Output = ()> + use<> {
    let source = catalog.add_source(database.to_string());
    let callers_source = catalog.add_callers_source(&database.to_string());
    let mut reader = Reader {
        source,
        stamp: None,
        has_rules: false,
        searched: HashSet::default(),
    };
    async move {
        let migrated = SetOnce::new();
        let rules = async {
            loop {
                let ended = reader.follow(&database, interval, &migrated).await;
                pause_after(ended, &reader.source).await;
            }
        };
        let callers = async {
            migrated.wait().await;
            caller_watch::watch(&database, callers_source, interval).await;
        };
        tokio::select! {
            () = rules => {}
            () = callers => {}
        }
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
    /// Returns once its connection is lost.
    async fn follow(
        &mut self,
        database: &Database,
        interval: Duration,
        migrated: &SetOnce<()>,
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
        let _ = migrated.set(());

        let mut listener = Listener::open(host, CHANNEL).await?;
        loop {
            self.source.rested().await;
            let mut transaction = listener.begin().await?;
            self.refresh(&mut transaction).await?;
            within(POLL_TIMEOUT, transaction.commit()).await?;
            if !listener.wait(self.source.hurried(), interval).await? {
                return Ok(());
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
