//! Where rules come from. Each source feeds the [`Catalog`], which builds the live snapshot.

mod catalog;
pub mod files;
pub mod postgres;
pub mod yaml;

pub use catalog::{BadStart, Catalog, Contribution, Feed, SourceStatus};
