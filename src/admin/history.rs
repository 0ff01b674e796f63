//! The history in Postgres: changes to the rules, and resets and grants.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::change::Change;
use super::error::Result;
use super::operations::Operations;
use crate::source::postgres::{self, Editor};

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Revisions {
    /// The newest first.
    pub revisions: Vec<Revision>,
    /// Resets and grants, the newest first. Absent if Postgres's role cannot read them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adjustments: Option<Vec<Adjustment>>,
}

/// A reset or a grant. It cannot be rolled back.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Adjustment {
    #[schema(value_type = String, format = DateTime)]
    pub at: Timestamp,
    pub author: String,
    /// `reset` or `grant`.
    pub action: String,
    /// Null, with no rules, for a bucket that the replica knew only by its digest.
    pub domain: Option<String>,
    pub rules: Vec<String>,
    /// The call's entries, with a short digest for each value that may be an API key.
    pub caller: String,
    /// Of a grant.
    pub amount: Option<i64>,
}

/// One transaction's changes.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Revision {
    pub revision: i64,
    #[schema(value_type = String, format = DateTime)]
    pub at: Timestamp,
    /// As the writer gave it, or else the role.
    pub author: String,
    /// The Postgres role that logged in.
    pub role: String,
    /// How many rules it changed. `changes` may list fewer.
    pub count: u64,
    pub changes: Vec<Change>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct HistoryFilter {
    /// Only changes to rules of this domain.
    pub domain: Option<String>,
    /// Only changes to rules of this name.
    pub name: Option<String>,
    /// Only what is older than this revision.
    pub before: Option<i64>,
    /// Only what is older than this time.
    #[param(value_type = Option<String>, format = DateTime)]
    pub until: Option<Timestamp>,
    /// How many revisions, and how many adjustments: 20 by default, 200 at most.
    pub limit: Option<u8>,
}

impl Operations {
    pub(super) async fn history(&self, filter: HistoryFilter) -> Result<Revisions> {
        let HistoryFilter {
            domain,
            name,
            before,
            until,
            limit,
        } = filter;
        let filter = postgres::HistoryFilter {
            domain,
            name,
            before,
            until,
        };
        let mut editor = Editor::for_reading(self.database()?).await?;
        let limit = limit.unwrap_or(20).min(200);
        let found = editor.history(&filter, limit).await?;
        let adjustments = editor.adjustments(&filter, limit).await?;
        Ok(Revisions {
            revisions: found.into_iter().map(Revision::from).collect(),
            adjustments: adjustments.map(|all| all.into_iter().map(Adjustment::from).collect()),
        })
    }
}

impl From<postgres::Revision> for Revision {
    fn from(stored: postgres::Revision) -> Self {
        let changes = stored.changes.into_iter();
        let changes = changes.map(|read| read.map_or_else(Change::unreadable, Change::from));
        Self {
            revision: stored.revision,
            at: stored.at,
            author: stored.author,
            role: stored.role,
            count: stored.count,
            changes: changes.collect(),
        }
    }
}

impl From<(Timestamp, postgres::Adjustment)> for Adjustment {
    fn from((at, stored): (Timestamp, postgres::Adjustment)) -> Self {
        Self {
            at,
            author: stored.author,
            action: stored.action,
            domain: stored.domain,
            rules: stored.rules,
            caller: stored.caller,
            amount: stored.amount,
        }
    }
}
