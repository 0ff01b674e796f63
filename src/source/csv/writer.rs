//! Writes callers so that a spreadsheet runs nothing, and so that they read back the same.

use std::borrow::Cow;

use foldhash::HashMap;

use super::cell::{literal, written};
use super::header::{self, MAX_COLUMNS};
use super::reader::doubt_about;
use crate::engine::callers::Caller;
use crate::engine::rules::DEFAULT_DOMAIN;

/// Leaves room for `entry`, `value`, `domain` and `expires_at`.
const MAX_KEYS: usize = MAX_COLUMNS - 4;

#[derive(Debug, thiserror::Error)]
#[error(
    "the callers add more than {MAX_KEYS} different keys; export one --entry or --domain at a time"
)]
pub struct TooManyColumns;

/// The columns that a set of callers needs.
#[derive(Default)]
pub struct Columns {
    first_entry: Option<String>,
    has_entries: bool,
    has_domains: bool,
    has_expiry: bool,
    /// The place of each added key, in the order in which they were met.
    keys: HashMap<String, usize>,
}

impl Columns {
    pub fn make_room_for(&mut self, caller: &Caller) -> Result<(), TooManyColumns> {
        let first = self
            .first_entry
            .get_or_insert_with(|| caller.entry.to_owned());
        self.has_entries |= first != caller.entry;
        self.has_domains |= caller.domain != DEFAULT_DOMAIN;
        self.has_expiry |= caller.expires_at.is_some();
        for &(key, _) in &caller.adds {
            if !self.keys.contains_key(key) {
                self.keys.insert(key.to_owned(), self.keys.len());
            }
        }
        match self.keys.len() {
            ..=MAX_KEYS => Ok(()),
            _ => Err(TooManyColumns),
        }
    }
}

pub struct CsvWriter {
    columns: Columns,
    csv: csv::Writer<Vec<u8>>,
}

impl CsvWriter {
    pub fn new(mut columns: Columns) -> csv::Result<Self> {
        columns.has_entries |= columns.first_entry.is_none();
        // With one column, the header could not be told from a title.
        columns.has_domains |= columns.keys.is_empty();
        let mut names = match &columns.first_entry {
            Some(entry) if !columns.has_entries => vec![header::written(entry, true)],
            _ => vec!["entry".to_owned(), "value".to_owned()],
        };
        let mut keys = Vec::from_iter(&columns.keys);
        keys.sort_unstable_by_key(|&(_, place)| place);
        names.extend(keys.into_iter().map(|(key, _)| header::written(key, false)));
        names.extend(columns.has_domains.then(|| "domain".to_owned()));
        names.extend(columns.has_expiry.then(|| "expires_at".to_owned()));
        let mut csv = csv::Writer::from_writer(Vec::new());
        csv.write_record(names)?;
        Ok(Self { columns, csv })
    }

    /// The columns must have room for the caller.
    pub fn write(&mut self, caller: &Caller) -> csv::Result<()> {
        let (columns, value) = (&self.columns, caller.value.canonical());
        let mut cells: Vec<Cow<str>> = Vec::new();
        cells.extend(columns.has_entries.then(|| written(caller.entry)));
        // The reader would take these for a footnote, a header or a slip.
        let is_doubtful = caller.adds.is_empty()
            || [caller.entry, "value"].contains(&value.as_str())
            || doubt_about(caller).is_some();
        cells.push(match is_doubtful {
            true => literal(&value).into(),
            false => written(&value),
        });
        let start = cells.len();
        cells.resize(start + columns.keys.len(), "".into());
        for &(key, value) in &caller.adds {
            if let Some(place) = columns.keys.get(key) {
                cells[start + place] = written(value);
            }
        }
        cells.extend(columns.has_domains.then(|| written(caller.domain)));
        let expiry = caller.expires_at.map(|time| time.to_string());
        cells.extend(
            columns
                .has_expiry
                .then(|| expiry.unwrap_or_default().into()),
        );
        self.csv
            .write_record(cells.iter().map(|cell| cell.as_bytes()))
    }

    pub fn finish(self) -> csv::Result<Vec<u8>> {
        Ok(self.csv.into_inner().map_err(|error| error.into_error())?)
    }
}
