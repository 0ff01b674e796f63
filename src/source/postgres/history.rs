//! Reads the record that Postgres's triggers keep of every change.

use jiff::Timestamp;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use sqlx::types::Json;
use sqlx::{query_as, query_scalar};

use super::database::{WORK_TIMEOUT, within};
use super::editor::Editor;
use super::error::DatabaseError;
use super::row::UnreadableRow;
use crate::source::Change;

/// One transaction's changes.
#[derive(Deserialize)]
pub struct Revision {
    pub revision: i64,
    pub at: Timestamp,
    pub author: String,
    pub role: String,
    /// How many rules it changed. `changes` may list fewer.
    pub count: u64,
    /// A change is unreadable if a newer version wrote it with a field that this one lacks.
    #[serde(skip)]
    pub changes: Vec<Result<Change, UnreadableRow>>,
}

/// Which changes to read. `None` selects all.
#[derive(Default)]
pub struct HistoryFilter {
    pub domain: Option<String>,
    pub name: Option<String>,
    /// Only revisions older than this one.
    pub before: Option<i64>,
    /// Only what happened before this time.
    pub until: Option<Timestamp>,
}

const MAX_LISTED_CHANGES: i64 = 50;

const REVISIONS: &str = "SELECT jsonb_build_object('revision', revision, 'at', at, 'author', author, \
        'role', role, \
        'count', (SELECT count(*) FROM rategate.changes c WHERE c.revision = r.revision)) \
    FROM rategate.revisions r \
    WHERE ($3::bigint IS NULL OR revision < $3) AND ($5::text IS NULL OR at < $5::timestamptz) \
    AND EXISTS (SELECT FROM rategate.changes c \
        WHERE c.revision = r.revision AND ($1::text IS NULL OR domain = $1) AND ($2::text IS NULL OR name = $2)) \
    ORDER BY revision DESC LIMIT $4";
const CHANGES: &str = "SELECT domain, name, before::text, after::text FROM rategate.changes \
    WHERE revision = $3 AND ($1::text IS NULL OR domain = $1) AND ($2::text IS NULL OR name = $2) \
    ORDER BY name, domain LIMIT $4";

impl Editor {
    /// The newest `limit` revisions, the newest first.
    pub async fn history(
        &mut self,
        filter: &HistoryFilter,
        limit: u8,
    ) -> Result<Vec<Revision>, DatabaseError> {
        let found = self.page(REVISIONS, filter, limit).await?;
        let mut revisions = Vec::new();
        for Json::<Revision>(revision) in found {
            let changes = self
                .changes(revision.revision, filter, Some(MAX_LISTED_CHANGES))
                .await?;
            revisions.push(Revision {
                changes,
                ..revision
            });
        }
        Ok(revisions)
    }

    /// Runs a query whose parameters are the domain, the name, `before`, the limit and `until`.
    pub(super) async fn page<T: DeserializeOwned + Send + Unpin + 'static>(
        &mut self,
        sql: &'static str,
        filter: &HistoryFilter,
        limit: u8,
    ) -> Result<Vec<Json<T>>, DatabaseError> {
        let query = query_scalar(sql)
            .bind(&filter.domain)
            .bind(&filter.name)
            .bind(filter.before)
            .bind(i64::from(limit))
            .bind(filter.until.map(|until| until.to_string()));
        within(WORK_TIMEOUT, query.persistent(false).fetch_all(&mut self.0)).await
    }

    /// Empty if there is no such revision.
    pub async fn all_changes(&mut self, revision: i64) -> Result<Vec<Change>, DatabaseError> {
        let changes = self
            .changes(revision, &HistoryFilter::default(), None)
            .await?;
        let changes: Result<_, _> = changes.into_iter().collect();
        changes.map_err(DatabaseError::Unreadable)
    }

    async fn changes(
        &mut self,
        revision: i64,
        filter: &HistoryFilter,
        limit: Option<i64>,
    ) -> Result<Vec<Result<Change, UnreadableRow>>, DatabaseError> {
        let query = query_as(CHANGES)
            .bind(&filter.domain)
            .bind(&filter.name)
            .bind(revision)
            .bind(limit);
        let rows: Vec<(String, String, Option<String>, Option<String>)> =
            within(WORK_TIMEOUT, query.persistent(false).fetch_all(&mut self.0)).await?;
        let changes = rows
            .into_iter()
            .filter_map(|(domain, name, before, after)| {
                let read =
                    |side: Option<String>| side.as_deref().map(serde_json::from_str).transpose();
                match (read(before), read(after)) {
                    (Ok(before), Ok(after)) => Change::between(before, after).map(Ok),
                    (Err(error), _) | (_, Err(error)) => Some(Err(UnreadableRow {
                        domain,
                        name,
                        overrides: None,
                        error: error.to_string(),
                    })),
                }
            });
        Ok(changes.collect())
    }
}
