//! The table of events. A row is a JSON object here, with a field for each column.

use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::types::Json;
use sqlx::{PgConnection, query, query_scalar, raw_sql};

use super::database::{Database, WORK_TIMEOUT, within};
use super::error::DatabaseError;

/// Postgres gives up first, so that no statement runs on for a client that has left.
const BEGIN: &str = "BEGIN; SET LOCAL jit = off; SET LOCAL statement_timeout = '50s'";
const INSERT: &str = "INSERT INTO rategate.events \
    SELECT * FROM jsonb_populate_recordset(NULL::rategate.events, $1) ON CONFLICT DO NOTHING";
/// One replica prunes at a time. Row locks would do that too, but take the right to update.
const PRUNE: &str = "DELETE FROM rategate.events WHERE id = ANY (ARRAY(\
    SELECT id FROM rategate.events \
    WHERE (SELECT pg_try_advisory_xact_lock(hashtext('rategate.events'))) \
        AND last_at < now() - make_interval(secs => $1) \
    ORDER BY last_at LIMIT $2))";
const PRUNED_AT_ONCE: u32 = 10_000;
const SEARCH: &str = "SELECT to_jsonb(e) - 'digests' FROM (SELECT * FROM rategate.events \
    WHERE ($1::text IS NULL OR domain = $1) \
        AND ($2::bigint[] IS NULL OR digests @> $2 OR bucket = ANY ($3::text[])) \
        AND ($4::float8 IS NULL OR last_at >= to_timestamp($4)) \
        AND ($5::float8 IS NULL OR first_at <= to_timestamp($5)) \
    ORDER BY last_at DESC LIMIT $6) e ORDER BY last_at DESC";

/// Which events to read. `None` selects all.
pub struct EventFilter {
    pub domain: Option<String>,
    /// Events that have all of these, or else one of the `buckets`.
    pub digests: Option<Vec<i64>>,
    pub buckets: Vec<String>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub limit: u32,
}

/// Keeps its connection from one transaction to the next, unless that fails.
pub struct EventTable {
    database: Database,
    idle: Option<PgConnection>,
}

impl EventTable {
    pub fn new(database: Database) -> Self {
        let idle = None;
        Self { database, idle }
    }

    /// Leaves out the rows whose `id` is there already.
    pub async fn append(&mut self, rows: &[impl Serialize + Sync]) -> Result<(), DatabaseError> {
        let mut connection = self.begin().await?;
        let insert = query(INSERT).bind(Json(rows)).persistent(false);
        within(WORK_TIMEOUT, insert.execute(&mut connection)).await?;
        self.commit(connection).await
    }

    /// Deletes the events that ended longer ago than `retention`, in short transactions.
    pub async fn prune(&mut self, retention: Duration) -> Result<(), DatabaseError> {
        loop {
            let mut connection = self.begin().await?;
            let delete = query(PRUNE)
                .bind(retention.as_secs_f64())
                .bind(i64::from(PRUNED_AT_ONCE))
                .persistent(false);
            let deleted = within(WORK_TIMEOUT, delete.execute(&mut connection)).await?;
            self.commit(connection).await?;
            if deleted.rows_affected() < PRUNED_AT_ONCE.into() {
                return Ok(());
            }
        }
    }

    /// The newest first.
    pub async fn search<T: DeserializeOwned + Send + Unpin + 'static>(
        &mut self,
        filter: EventFilter,
    ) -> Result<Vec<T>, DatabaseError> {
        let seconds = |time: Timestamp| time.as_duration().as_secs_f64();
        let mut connection = self.begin().await?;
        let select = query_scalar::<_, Json<T>>(SEARCH)
            .bind(filter.domain)
            .bind(filter.digests)
            .bind(filter.buckets)
            .bind(filter.since.map(seconds))
            .bind(filter.until.map(seconds))
            .bind(i64::from(filter.limit))
            .persistent(false);
        let rows = within(WORK_TIMEOUT, select.fetch_all(&mut connection)).await?;
        self.commit(connection).await?;
        Ok(rows.into_iter().map(|Json(row)| row).collect())
    }

    async fn begin(&mut self) -> Result<PgConnection, DatabaseError> {
        let mut connection = match self.idle.take() {
            Some(connection) => connection,
            None => self.database.connect().await?,
        };
        within(WORK_TIMEOUT, raw_sql(BEGIN).execute(&mut connection)).await?;
        Ok(connection)
    }

    async fn commit(&mut self, mut connection: PgConnection) -> Result<(), DatabaseError> {
        within(WORK_TIMEOUT, raw_sql("COMMIT").execute(&mut connection)).await?;
        self.idle = Some(connection);
        Ok(())
    }
}
