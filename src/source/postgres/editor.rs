//! One transaction on the rules. Dropping it changes nothing.

use std::sync::Arc;

use sqlx::{AssertSqlSafe, PgConnection, query, query_scalar, raw_sql};

use super::database::{Database, WORK_TIMEOUT, within};
use super::error::DatabaseError;
use super::row::{self, Batch, Rows};
use super::schema;
use crate::engine::rules::Definition;
use crate::source::Change;

const DELETE: &str = "DELETE FROM rategate.rules r USING unnest($1::text[], $2::text[]) AS gone (domain, name) \
    WHERE (r.domain, r.name) = (gone.domain, gone.name)";

pub struct Editor(pub(super) PgConnection);

impl Editor {
    pub async fn for_reading(database: &Database) -> Result<Self, DatabaseError> {
        let begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL jit = off; \
            LOCK rategate.rules IN ACCESS SHARE MODE";
        Self::begin(database, begin).await
    }

    /// Other writers wait until it ends, so what it reads is what it changes. Readers do not.
    pub async fn for_writing(database: &Database) -> Result<Self, DatabaseError> {
        database.upgrade().await?;
        // A weaker lock would let a `SELECT … FOR UPDATE` in, and deadlock with its UPDATE.
        let begin = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL jit = off; \
            SET LOCAL lock_timeout = '30s'; LOCK rategate.rules IN EXCLUSIVE MODE";
        let mut editor = Self::begin(database, begin).await?;
        within(WORK_TIMEOUT, schema::expect_triggers(&mut editor.0)).await?;
        Ok(editor)
    }

    pub(super) async fn begin(
        database: &Database,
        statements: &'static str,
    ) -> Result<Self, DatabaseError> {
        let mut connection = database.connect().await?;
        within(WORK_TIMEOUT, raw_sql(statements).execute(&mut connection)).await?;
        within(WORK_TIMEOUT, schema::expect_data(&mut connection)).await?;
        Ok(Self(connection))
    }

    pub async fn rows(&mut self) -> Result<Rows, DatabaseError> {
        within(WORK_TIMEOUT, row::read_all(&mut self.0)).await
    }

    /// Fails if any row is unreadable, since a list without that row would look complete.
    pub async fn rules(&mut self) -> Result<Vec<Arc<Definition>>, DatabaseError> {
        let mut rows = self.rows().await?;
        match rows.unreadable.pop() {
            Some(row) => Err(DatabaseError::Unreadable(row)),
            None => Ok(rows.definitions),
        }
    }

    pub async fn commit(mut self) -> Result<(), DatabaseError> {
        within(WORK_TIMEOUT, raw_sql("COMMIT").execute(&mut self.0))
            .await
            .map(drop)
    }

    /// Gives the number of the revision.
    pub async fn write(&mut self, changes: &[Change], author: &str) -> Result<i64, DatabaseError> {
        let (mut inserted, mut updated) = (Batch::default(), Batch::default());
        let mut deleted = (Vec::new(), Vec::new());
        for change in changes {
            let pushed = match (&change.before, &change.after) {
                (None, Some(after)) => inserted.push(None, after),
                (Some(before), Some(after)) => updated.push(Some(before), after),
                (_, None) => {
                    deleted.extend([change.key()]);
                    Ok(())
                }
            };
            pushed.map_err(|error| sqlx::Error::Encode(error.into()))?;
        }
        let records = Batch::RECORDS;
        let insert = format!(
            "INSERT INTO rategate.rules ({0}) SELECT {0} FROM {records}",
            inserted.columns("")
        );
        let update = format!(
            "UPDATE rategate.rules r SET ({}) = ROW({}) FROM {records} n \
             WHERE (r.domain, r.name) = (n.domain, n.name)",
            updated.columns(""),
            updated.columns("n.")
        );
        let mut statements = vec![
            query("SELECT set_config('rategate.author', $1, true)").bind(author),
            query(DELETE).bind(deleted.0).bind(deleted.1),
        ];
        for (sql, batch) in [(insert, inserted), (update, updated)] {
            if !batch.is_empty() {
                // Only the names of `RuleSpec`'s fields are put into the text.
                statements.push(query(AssertSqlSafe(sql)).bind(batch.json()));
            }
        }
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
