//! The connection on which a source follows its table. It both listens and polls, so each poll
//! proves that the listener is alive.

use std::time::Duration;

use sqlx::postgres::{PgConnectOptions, PgListener, PgPoolOptions};
use sqlx::{Acquire, PgTransaction};

use super::database::{CONNECT_TIMEOUT, within};
use super::error::DatabaseError;
use crate::source::SourceHandle;

pub(super) const POLL_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(500);

pub(super) struct Listener(PgListener);

impl Listener {
    pub async fn open(host: PgConnectOptions, channel: &str) -> Result<Self, DatabaseError> {
        let pool = PgPoolOptions::new().max_connections(1);
        let pool = pool.connect_lazy_with(host);
        let mut listener = within(CONNECT_TIMEOUT, PgListener::connect_with(&pool)).await?;
        listener.eager_reconnect(false);
        match within(POLL_TIMEOUT, listener.listen(channel)).await {
            // A standby cannot listen. The timer still works.
            Err(DatabaseError::Sql(sqlx::Error::Database(error))) => {
                tracing::warn!(%error, "cannot LISTEN to {channel}; reading on the timer alone");
            }
            listening => listening?,
        }
        Ok(Self(listener))
    }

    /// Begins a refresh, which answers every notification so far.
    pub async fn begin(&mut self) -> Result<PgTransaction<'_>, DatabaseError> {
        while self.0.next_buffered().is_some() {}
        within(POLL_TIMEOUT, self.0.begin()).await
    }

    /// Waits for a notification, for `hurried` or for the timer. False if the connection is lost.
    pub async fn wait(
        &mut self,
        hurried: impl Future<Output = ()>,
        interval: Duration,
    ) -> Result<bool, DatabaseError> {
        tokio::select! {
            notified = self.0.try_recv() => Ok(notified?.is_some()),
            _ = tokio::time::timeout(interval, hurried) => Ok(true),
        }
    }
}

/// Reports how a connection ended, and waits until the next may be tried.
pub(super) async fn pause_after(ended: Result<(), DatabaseError>, source: &SourceHandle) {
    match ended {
        // `NoSchema` advises a migration, which would make a restore in progress fail.
        Err(DatabaseError::NoSchema) => source.failed(&DatabaseError::Incomplete),
        Err(error) => source.failed(&error),
        Ok(()) => {}
    }
    tokio::time::sleep(RETRY_PAUSE).await;
}
