//! The record of resets and grants.

use std::time::Duration;

use jiff::Timestamp;
use serde::Deserialize;
use sqlx::types::Json;
use sqlx::{query, query_scalar};

use super::database::{Database, WORK_TIMEOUT, within};
use super::editor::Editor;
use super::error::DatabaseError;
use super::history::HistoryFilter;

/// Someone is waiting to hear of a reset that has already been made.
const RECORD_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Deserialize)]
pub struct Adjustment {
    pub author: String,
    pub action: String,
    pub domain: Option<String>,
    pub rules: Vec<String>,
    pub caller: String,
    pub amount: Option<i64>,
}

const INSERT: &str = "INSERT INTO rategate.adjustments (author, action, domain, rules, caller, amount) \
    VALUES ($1, $2, $3, $4, $5, $6)";
const IS_READABLE: &str = "SELECT coalesce(has_table_privilege(to_regclass('rategate.adjustments')::oid, 'SELECT'), false)";
const SELECT: &str = "SELECT jsonb_build_array(at, to_jsonb(a)) FROM rategate.adjustments a \
    WHERE ($1::text IS NULL OR domain = $1) AND ($2::text IS NULL OR $2 = ANY (rules)) \
        AND at < least((SELECT min(at) FROM rategate.revisions WHERE revision >= $3), $5::timestamptz, 'infinity') \
    ORDER BY at DESC LIMIT $4";

impl Database {
    pub async fn record(&self, adjustment: &Adjustment) -> Result<(), DatabaseError> {
        let insert = query(INSERT)
            .bind(&adjustment.author)
            .bind(&adjustment.action)
            .bind(&adjustment.domain)
            .bind(&adjustment.rules)
            .bind(&adjustment.caller)
            .bind(adjustment.amount);
        let record = async {
            // Or else each reset would leave a connection waiting behind someone's lock.
            let mut editor = Editor::begin(self, "BEGIN; SET LOCAL lock_timeout = '3s'").await?;
            insert.persistent(false).execute(&mut editor.0).await?;
            editor.commit().await
        };
        within(RECORD_TIMEOUT, record).await
    }
}

impl Editor {
    /// The newest first. `None` if the schema is older than the table, or the role may not read it.
    pub async fn adjustments(
        &mut self,
        filter: &HistoryFilter,
        limit: u8,
    ) -> Result<Option<Vec<(Timestamp, Adjustment)>>, DatabaseError> {
        let check = query_scalar(IS_READABLE).persistent(false);
        let is_readable: bool = within(WORK_TIMEOUT, check.fetch_one(&mut self.0)).await?;
        if !is_readable {
            return Ok(None);
        }
        let rows = self.page(SELECT, filter, limit).await?;
        Ok(Some(rows.into_iter().map(|Json(row)| row).collect()))
    }
}
