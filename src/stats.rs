//! Watches decisions: each rule's counts for Prometheus, recent traffic for the admin API, and events.

mod collector;
mod counts;
pub mod events;
mod observer;
mod recent;
mod report;
mod samples;
mod series;
mod text;
mod top;
mod traces;
mod unmatched;
mod worker;

pub use self::collector::Stats;
pub use self::counts::{RuleCounts, entry};
pub use self::observer::{Collector, Observer, SeriesSweeper};
pub use self::recent::{Recent, Second};
pub use self::report::{Report, Search};
pub use self::samples::Example;
pub use self::series::{MAX_LABELLED, write_counter};
pub use self::text::printable;
pub use self::top::Caller;
pub use self::traces::{TraceSettings, Traces};
pub use self::unmatched::Shape;
