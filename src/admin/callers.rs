//! The operations on callers. A caller's value may be an API key, so it travels only in the bodies
//! of requests and answers, and no error quotes it.

mod browse;
mod edit;
mod export;
mod identity;
mod import;
mod merge;
mod plan;
mod ranges;

pub use self::browse::{CallerFilter, CallerPage, CallerView};
pub use self::edit::{CallerEdited, DeleteCaller, SetCaller};
pub use self::export::ExportFilter;
pub use self::identity::CallerName;
pub use self::import::{ImportOptions, Imported, MAX_CSV_BYTES};
