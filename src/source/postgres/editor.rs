//! One transaction on the rules. Dropping it changes nothing.

use std::sync::Arc;

use serde::Serialize;
use sqlx::{PgConnection, query, query_scalar, raw_sql};

use super::{Database, DatabaseError, WORK_TIMEOUT, row, within};
use crate::rules::{Change, Definition, Mode, RuleSpec};

const DELETE: &str = "DELETE FROM rategate.rules r USING unnest($1::text[], $2::text[]) AS gone (domain, name) \
    WHERE (r.domain, r.name) = (gone.domain, gone.name)";
const UPDATE: &str = "UPDATE rategate.rules r SET \
        (match, rate, period, burst, cost, algorithm, per, overrides, mode, unlimited, overdraft, \
        on_failure, expires_at) = (n.match, n.rate, n.period, n.burst, n.cost, n.algorithm, n.per, \
        n.overrides, n.mode, n.unlimited, n.overdraft, n.on_failure, n.expires_at) \
    FROM json_populate_recordset(NULL::rategate.rule, $1::json) n \
    WHERE (r.domain, r.name) = (n.domain, n.name)";
const INSERT: &str = "INSERT INTO rategate.rules \
    SELECT * FROM json_populate_recordset(NULL::rategate.rule, $1::json)";
/// So that the history's rules come out as JSON that reads as a `RuleSpec`.
const SETTINGS: &str =
    "SET LOCAL intervalstyle = iso_8601; SET LOCAL timezone = 'UTC'; SET LOCAL jit = off";

pub struct Editor(pub(super) PgConnection);

impl Editor {
    pub async fn for_reading(database: &Database) -> Result<Self, DatabaseError> {
        Self::begin(database, "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY").await
    }

    /// Other writers wait until it ends, so what it reads is what it changes. Readers do not.
    pub async fn for_writing(database: &Database) -> Result<Self, DatabaseError> {
        database.migrate().await?;
        let begin = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '30s'; \
            LOCK rategate.rules IN SHARE ROW EXCLUSIVE MODE";
        Self::begin(database, begin).await
    }

    async fn begin(database: &Database, statements: &'static str) -> Result<Self, DatabaseError> {
        let mut connection = database.connect().await?;
        for statements in [statements, SETTINGS] {
            within(WORK_TIMEOUT, raw_sql(statements).execute(&mut connection)).await?;
        }
        Ok(Self(connection))
    }

    pub async fn rules(&mut self) -> Result<Vec<Arc<Definition>>, DatabaseError> {
        Ok(within(WORK_TIMEOUT, row::read_all(&mut self.0, &[]))
            .await?
            .definitions)
    }

    pub async fn commit(mut self) -> Result<(), DatabaseError> {
        within(WORK_TIMEOUT, raw_sql("COMMIT").execute(&mut self.0))
            .await
            .map(drop)
    }

    /// Gives the number of the revision.
    pub async fn write(&mut self, changes: &[Change], author: &str) -> Result<i64, DatabaseError> {
        let deleted = changes.iter().filter(|change| change.after.is_none());
        let (domains, names): (Vec<_>, Vec<_>) = deleted.map(Change::key).unzip();
        let rows = |are_new| {
            let changes = changes
                .iter()
                .filter(|change| change.before.is_none() == are_new);
            let rows: Vec<_> = changes
                .filter_map(|change| change.after.as_ref())
                .map(Row::new)
                .collect();
            serde_json::to_string(&rows).map_err(|error| sqlx::Error::Encode(error.into()))
        };
        let statements = [
            query("SELECT set_config('rategate.author', $1, true)").bind(author),
            query(INSERT).bind(rows(true)?),
            query(UPDATE).bind(rows(false)?),
            query(DELETE).bind(domains).bind(names),
        ];
        let write = async {
            for statement in statements {
                statement.persistent(false).execute(&mut self.0).await?;
            }
            let latest = query_scalar("SELECT max(revision) FROM rategate.revisions");
            latest.persistent(false).fetch_one(&mut self.0).await
        };
        within(WORK_TIMEOUT, write).await
    }
}

/// A rule with its period as Postgres spells it, and with the two fields that cannot be NULL.
#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    rest: RuleSpec,
    period: Option<String>,
    mode: Mode,
    unlimited: bool,
}

impl Row {
    fn new(spec: &RuleSpec) -> Self {
        Self {
            period: spec
                .period
                .map(|period| period.to_string().replace("mo", "mon")),
            mode: spec.mode,
            unlimited: spec.unlimited,
            rest: RuleSpec {
                period: None,
                mode: Mode::Enforce,
                unlimited: false,
                ..spec.clone()
            },
        }
    }
}
