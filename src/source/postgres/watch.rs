//! Reads the rules on the timer and, sooner, on NOTIFY.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use sqlx::postgres::{PgListener, PgPoolOptions};
use sqlx::{Acquire, AssertSqlSafe, Connection, PgConnection, Row};

use super::{CONNECT_TIMEOUT, Database, DatabaseError, migrate, row, within};
use crate::rules::{Definition, Origin};
use crate::source::{Contribution, Feed};

const CHANNEL: &str = "rategate_rules";
const POLL_TIMEOUT: Duration = Duration::from_secs(5);
/// For a migration, or for reading every rule.
const LOAD_TIMEOUT: Duration = Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// Feeds the catalog for ever. While Postgres is away, the last good rules serve.
pub async fn watch(database: Database, feed: Feed, interval: Duration) {
    let mut reader = Reader {
        feed,
        stamp: None,
        last_good: Vec::new(),
    };
    loop {
        let Err(error) = reader.follow(&database, interval).await;
        reader.feed.failed(&error);
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

struct Reader {
    feed: Feed,
    /// Changes with every write to the rules.
    stamp: Option<String>,
    last_good: Vec<Arc<Definition>>,
}

impl Reader {
    /// One connection both listens and polls, so each poll proves that the listener is alive.
    async fn follow(
        &mut self,
        database: &Database,
        interval: Duration,
    ) -> Result<Infallible, DatabaseError> {
        // On a connection of its own, because a pool hides why it cannot connect.
        let mut connection = database.connect().await?;
        if within(LOAD_TIMEOUT, migrate(&mut connection)).await? {
            tracing::info!("migrated the schema `rategate`");
        }
        within(POLL_TIMEOUT, connection.close()).await?;

        let pool = PgPoolOptions::new().max_connections(1);
        let pool = pool.connect_lazy_with(database.0.clone());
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
            while listener.next_buffered().is_some() {}
            let mut transaction = within(POLL_TIMEOUT, listener.begin()).await?;
            self.refresh(&mut transaction).await?;
            within(POLL_TIMEOUT, transaction.commit()).await?;
            // A lost connection ends the wait too; the next refresh reconnects and catches up.
            if let Ok(notified) = tokio::time::timeout(interval, listener.try_recv()).await {
                notified?;
            }
        }
    }

    async fn refresh(&mut self, connection: &mut PgConnection) -> Result<(), DatabaseError> {
        // Read before the rules: a write in between then causes one more load, not one too few.
        let stamp = sqlx::query_scalar("SELECT stamp::text FROM rategate.state").persistent(false);
        let stamp = Some(within(POLL_TIMEOUT, stamp.fetch_one(&mut *connection)).await?);
        if stamp == self.stamp {
            self.feed.unchanged();
            return Ok(());
        }
        let contribution = within(LOAD_TIMEOUT, self.load(connection)).await?;
        self.stamp = stamp;
        self.last_good.clone_from(&contribution.definitions);
        self.feed.loaded(contribution);
        Ok(())
    }

    async fn load(&self, connection: &mut PgConnection) -> sqlx::Result<Contribution> {
        let select = format!("SELECT {} FROM rategate.rules", row::COLUMNS);
        let query = sqlx::query(AssertSqlSafe(select)).persistent(false);
        let mut rows = query.fetch(connection);
        let mut loaded = Contribution::default();
        let mut unreadable = foldhash::HashSet::<(String, String)>::default();
        while let Some(row) = rows.try_next().await? {
            match row::read(&row) {
                Ok(spec) => {
                    let origin = Origin::Postgres;
                    loaded
                        .definitions
                        .push(Arc::new(Definition { spec, origin }));
                }
                Err(error) => {
                    let name = row.try_get("name")?;
                    loaded
                        .unreadable
                        .push(format!("Postgres: rule {name:?}: {error}"));
                    unreadable.insert((row.try_get("domain")?, name));
                }
            }
        }
        if !unreadable.is_empty() {
            let name = |old: &Definition| (old.spec.domain().to_owned(), old.spec.name.clone());
            let stand_ins = self
                .last_good
                .iter()
                .filter(|old| unreadable.contains(&name(old)));
            loaded.definitions.extend(stand_ins.cloned());
        }
        Ok(loaded)
    }
}
