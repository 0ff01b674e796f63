//! Operating rategate. [`Operations`] has all the logic; the admin API exposes it, and the CLI and
//! the console are clients of that API.

mod access;
mod audit;
mod browse;
mod callers;
mod change;
mod console;
mod counts;
mod edit;
mod error;
mod events;
mod fleet;
mod grant;
mod history;
mod inspect;
mod lint;
mod lookups;
mod misses;
mod operations;
mod progress;
mod reset;
mod review;
mod router;
mod routes;
mod schema;
mod token;
mod users;
mod users_file;
mod watch;
mod words;

use std::sync::Arc;

use axum::{Extension, Router, middleware};

pub use self::access::Access;
pub use self::browse::{RulePage, RuleView, Rules};
pub use self::callers::{
    CallerEdited, CallerFilter, CallerName, CallerPage, CallerView, DeleteCaller, Imported,
    MAX_CSV_BYTES, SetCaller,
};
pub use self::change::Change;
pub use self::edit::{Apply, Edited, Prune, Put, Rollback};
pub use self::events::{EventSearch, EventView, FoundEvents};
pub use self::fleet::{Coverage, Fleet, Heartbeat, Keys, Local};
pub use self::grant::{Grant, Granted};
pub use self::history::Revisions;
pub use self::inspect::{Explanation, Question};
pub use self::lint::warning_for;
pub use self::misses::may_show;
pub use self::operations::{Operations, Replica};
pub use self::progress::Progress;
pub use self::reset::{Refilled, Reset};
pub use self::token::{BadToken, Token};
pub use self::users::{BadUser, Role, User, Users};
pub use self::users_file::UsersFile;
pub use self::watch::{Status, TopCallers, TopSearch, UnmatchedShapes};
pub use self::words::in_utc;

/// The API, for holders of a token, and the console's files, which hold no data.
pub fn router(operations: Operations, access: Arc<Access>) -> Router {
    let guard = middleware::from_fn_with_state(access, access::authenticate);
    routes::api(operations)
        .layer(guard)
        .merge(console::router())
}

/// The API for a command that goes straight to Postgres, where the database's own rights decide.
pub fn api(operations: Operations) -> Router {
    routes::api(operations).layer(Extension(access::Identity::SHARED))
}
