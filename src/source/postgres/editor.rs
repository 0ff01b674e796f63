//! One transaction on the rules. Dropping it changes nothing.

use std::sync::Arc;

use serde::Serialize;
use sqlx::{PgConnection, query, query_scalar, raw_sql};

use super::{Database, DatabaseError, WORK_TIMEOUT, row, within};
use crate::rules::{Change, Definition, RuleSpec};

const DELETE: &str = "DELETE FROM rategate.rules r USING unnest($1::text[], $2::text[]) AS gone (domain, name) \
    WHERE (r.domain, r.name) = (gone.domain, gone.name)";
const UPSERT: &str = "INSERT INTO rategate.rules AS r \
    SELECT domain, name, match, rate, period, burst, cost, algorithm, per, overrides, \
        coalesce(mode, 'enforce'), coalesce(unlimited, false), overdraft, on_failure, expires_at \
    FROM json_populate_recordset(NULL::rategate.rules, $1::json) \
    ON CONFLICT (domain, name) DO UPDATE SET \
        (match, rate, period, burst, cost, algorithm, per, overrides, mode, unlimited, overdraft, \
        on_failure, expires_at) = (excluded.match, excluded.rate, excluded.period, excluded.burst, \
        excluded.cost, excluded.algorithm, excluded.per, excluded.overrides, excluded.mode, \
        excluded.unlimited, excluded.overdraft, excluded.on_failure, excluded.expires_at)";

pub struct Editor(pub(super) PgConnection);

impl Editor {
    pub async fn for_reading(database: &Database) -> Result<Self, DatabaseError> {
        Self::begin(database, "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY").await
    }

    /// Other writers wait until it ends, so what it reads is what it changes. Readers do not.
    pub async fn for_writing(database: &Database) -> Result<Self, DatabaseError> {
        database.migrate().await?;
        let begin = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '30s'; \
            SET LOCAL jit = off; LOCK rategate.rules IN SHARE ROW EXCLUSIVE MODE";
        Self::begin(database, begin).await
    }

    async fn begin(database: &Database, statements: &'static str) -> Result<Self, DatabaseError> {
        let mut connection = database.connect().await?;
        within(WORK_TIMEOUT, raw_sql(statements).execute(&mut connection)).await?;
        Ok(Self(connection))
    }

    pub async fn rules(&mut self) -> Result<Vec<Arc<Definition>>, DatabaseError> {
        Ok(within(WORK_TIMEOUT, row::read_all(&mut self.0, &[]))
            .await?
            .definitions)
    }

    /// Gives the number of the revision.
    pub async fn commit(mut self, changes: &[Change], author: &str) -> Result<i64, DatabaseError> {
        let deleted = changes.iter().filter(|change| change.after.is_none());
        let (domains, names): (Vec<_>, Vec<_>) = deleted.map(Change::key).unzip();
        let rows: Vec<_> = changes
            .iter()
            .filter_map(|change| change.after.as_ref())
            .map(Row::new)
            .collect();
        let rows =
            serde_json::to_string(&rows).map_err(|error| sqlx::Error::Encode(error.into()))?;
        let statements = [
            query("SELECT set_config('rategate.author', $1, true)").bind(author),
            query(DELETE).bind(domains).bind(names),
            query(UPSERT).bind(rows),
        ];
        let write = async {
            for statement in statements {
                statement.persistent(false).execute(&mut self.0).await?;
            }
            let latest = query_scalar("SELECT max(revision) FROM rategate.revisions");
            let revision = latest.persistent(false).fetch_one(&mut self.0).await?;
            raw_sql("COMMIT").execute(&mut self.0).await?;
            Ok::<i64, sqlx::Error>(revision)
        };
        within(WORK_TIMEOUT, write).await
    }
}

/// A rule with its period as Postgres spells it.
#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    spec: RuleSpec,
    period: Option<String>,
}

impl Row {
    fn new(spec: &RuleSpec) -> Self {
        Self {
            period: spec
                .period
                .map(|period| period.to_string().replace("mo", "mon")),
            spec: RuleSpec {
                period: None,
                ..spec.clone()
            },
        }
    }
}
