//! Trying rules with no server: the service's own limiter, on a clock that a test or a log sets.

mod access_log;
mod reorder;
mod replay;
mod report;
mod rule_tests;
mod sandbox;
mod tally;

pub use self::replay::{ReplayOptions, replay};
pub use self::report::{CallerCount, Report};
pub use self::rule_tests::run_tests;
pub use self::sandbox::Sandbox;
