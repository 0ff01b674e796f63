//! What the operations work on. Each operation is a method, in the file for its topic.

use std::sync::Arc;

use super::error::{Error, Result};
use super::fleet::Fleet;
use super::progress::Imports;
use crate::engine::callers::Callers;
use crate::limiter::{Limiter, Shared};
use crate::source::postgres::Database;
use crate::store::redis::RedisSettings;

/// A service may have no `database`, and the CLI has no `replica` when it goes straight to Postgres.
pub struct Operations {
    pub database: Option<Database>,
    pub replica: Option<Replica>,
    pub imports: Imports,
}

/// The running service.
pub struct Replica {
    pub name: String,
    pub limiter: Limiter,
    pub shared: Arc<Shared>,
    pub fleet: Fleet,
    pub redis: Option<Arc<RedisSettings>>,
}

impl Operations {
    pub(super) fn database(&self) -> Result<&Database> {
        let none = "this service has no --database-url, and rules from files or xDS are read-only";
        self.database
            .as_ref()
            .ok_or_else(|| Error::Invalid(none.into()))
    }

    /// A copy, which shares the rows. While the live one is held, its source cannot go on.
    pub(super) fn live_callers(&self) -> Result<Callers> {
        Ok(Callers::clone(
            &self.replica()?.shared.catalog.callers.load(),
        ))
    }

    /// The CLI may be the first to use this database, so it creates the schema. A service did that
    /// when it started: if the schema is missing now, a restore is under way, and creating it would
    /// make the restore fail.
    pub(super) async fn create_schema(&self) -> Result<()> {
        if self.replica.is_none() {
            self.database()?.migrate().await?;
        }
        Ok(())
    }

    pub(super) fn replica(&self) -> Result<&Replica> {
        let none = "this needs a running service, not just its database";
        self.replica
            .as_ref()
            .ok_or_else(|| Error::Invalid(none.into()))
    }
}
