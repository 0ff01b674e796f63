//! Rules, callers and events in Postgres.
//!
//! Every query runs inside a transaction and prepares no named statement, so that it works through
//! PgBouncer in transaction mode.

mod adjustments;
mod caller_editor;
mod caller_log;
mod caller_watch;
mod database;
mod editor;
mod error;
mod events;
mod history;
mod hosts;
mod last_good;
mod listener;
mod row;
mod schema;
mod watch;

pub use self::adjustments::Adjustment;
pub use self::caller_editor::{CallerEditor, Selection};
pub use self::database::Database;
pub use self::editor::Editor;
pub use self::error::DatabaseError;
pub use self::events::{EventFilter, EventTable};
pub use self::history::{HistoryFilter, Revision};
pub use self::row::{Rows, UnreadableRow};
pub use self::watch::watch;
