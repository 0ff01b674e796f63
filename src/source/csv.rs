//! Callers as CSV, in the forms in which spreadsheets save it.

mod cell;
mod header;
mod reader;
mod records;
#[cfg(test)]
mod tests;
mod writer;

pub use self::reader::{CsvFile, Defaults, parse_expiry};
pub use self::records::{Fault, Offset};
pub use self::writer::{Columns, CsvWriter, TooManyColumns};
