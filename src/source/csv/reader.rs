//! Reads the rows of a file as callers.

use csv::StringRecord;
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;

use super::cell::Cell;
use super::header::{Column, Header};
use super::records::{Fault, Offset, Records, is_comment, line_at};
use crate::engine::callers::{Caller, CallerSpec, CallerValue};

const ESCAPE: &str = "To keep it as it is, put ' before it";

/// What the command says for all rows.
#[derive(Clone, Default)]
pub struct Defaults {
    pub domain: Option<String>,
    pub entry: Option<String>,
    /// Each is `key=value`.
    pub adds: Vec<String>,
}

/// It keeps no rows, so that a large file costs little more than its text. A row can be read again.
pub struct CsvFile<'a> {
    text: &'a str,
    defaults: &'a Defaults,
    header: Header,
    records: Records<'a>,
    record: StringRecord,
}

impl<'a> CsvFile<'a> {
    pub fn open(bytes: &'a [u8], defaults: &'a Defaults) -> Result<Self, Fault> {
        let text = str::from_utf8(bytes).map_err(|error| {
            let why = "this is not UTF-8 text; save the file as \"CSV UTF-8\"";
            Fault::at(bytes, error.valid_up_to(), why)
        })?;
        let text = text.trim_start_matches('\u{feff}');
        let header = Header::find(text, defaults.entry.as_deref())?;
        Ok(Self {
            records: Records::new(text, header.separator).starting_at(header.end),
            record: StringRecord::new(),
            text,
            defaults,
            header,
        })
    }

    /// The added keys that the header names.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.header.named().filter_map(|column| match column {
            Column::Adds(key) => Some(key.as_str()),
            _ => None,
        })
    }

    pub fn has_expiry(&self) -> bool {
        self.header.columns.contains(&Column::ExpiresAt)
    }

    /// It reads all the text before `offset`, so it is for errors only.
    pub fn line(&self, offset: Offset) -> usize {
        line_at(self.text.as_bytes(), offset)
    }

    pub fn fault(&self, offset: Offset, message: impl ToString) -> Fault {
        Fault::at(self.text.as_bytes(), offset, message)
    }

    pub fn row_at(&mut self, offset: Offset) -> Result<CallerSpec, Fault> {
        self.records.seek(offset);
        self.records.read(&mut self.record);
        self.caller().map_err(|why| self.fault(offset, why))
    }

    /// A comment in a list, or the header again where files were joined.
    fn is_skipped(&self) -> bool {
        let is_plain = |cell| !matches!(Cell::read(cell), Cell::Literal(_));
        (self.header.is_list() && is_comment(&self.record))
            || (self.record == self.header.cells && self.record.iter().all(is_plain))
    }

    fn caller(&self) -> Result<CallerSpec, String> {
        let columns = &self.header.columns;
        if self.record.len() < columns.len() {
            let (has, needs) = (self.record.len(), columns.len());
            return Err(format!("it has {has} of the header's {needs} cells"));
        }
        let mut spec = CallerSpec {
            domain: self.defaults.domain.clone(),
            entry: self.header.entry.clone().unwrap_or_default(),
            adds: self.defaults.adds.clone(),
            ..CallerSpec::default()
        };
        let mut is_literal = false;
        for (at, cell) in self.record.iter().map(Cell::read).enumerate() {
            let column = columns.get(at).unwrap_or(&Column::Unnamed);
            is_literal |= *column == Column::Value && matches!(cell, Cell::Literal(_));
            fill(&mut spec, column, cell).map_err(|why| format!("column {} {why}", at + 1))?;
        }
        if spec.value.is_empty() {
            return Err("the caller's value is missing".into());
        }
        let caller = spec.validate().map_err(|error| error.to_string())?;
        if !is_literal {
            if let Some(doubt) = doubt_about(&caller) {
                return Err(format!("{doubt}. {ESCAPE}"));
            }
            // It is more likely a total or a footnote than a caller.
            if caller.adds.is_empty() {
                return Err(
                    "it adds nothing; fill in a column, or give KEY=VALUE for all rows".into(),
                );
            }
        }
        Ok(caller.to_spec())
    }
}

impl Iterator for CsvFile<'_> {
    /// A valid caller in its canonical spelling, or what is wrong with the row.
    type Item = (Offset, Result<CallerSpec, String>);

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let offset = self.records.read(&mut self.record)?;
            if !self.is_skipped() {
                return Some((offset, self.caller()));
            }
        }
    }
}

fn fill(spec: &mut CallerSpec, column: &Column, cell: Cell) -> Result<(), String> {
    let text = cell.into_text().map_err(|damage| match column {
        Column::ExpiresAt => damage.to_owned(),
        _ => format!("{damage}. {ESCAPE}"),
    });
    let Some(text) = text? else { return Ok(()) };
    if text.contains(['\r', '\n']) {
        return Err("holds a line break; is a closing quote missing?".into());
    }
    if text.contains(char::is_control) {
        return Err("holds a tab or another control character".into());
    }
    match column {
        Column::Unnamed => return Err("has a value, but no name in the header".into()),
        Column::Entry => spec.entry = text.into(),
        Column::Value => spec.value = text.into(),
        Column::Domain if spec.domain.as_ref().is_some_and(|given| *given != text) => {
            return Err("has another domain than --domain".into());
        }
        Column::Domain => spec.domain = Some(text.into()),
        Column::ExpiresAt => {
            let advice =
                "must be a time from 1970 to 9998, such as 2027-03-01 or 2027-03-01T12:00:00+01:00";
            spec.expires_at = Some(parse_expiry(&text).ok_or(advice)?);
        }
        Column::Adds(key) if key.contains('=') => return Err("has `=` in its name".into()),
        Column::Adds(key) => spec.adds.push(format!("{key}={text}")),
    }
    Ok(())
}

/// A time without an offset is in UTC. The range and the precision are those of the table.
pub fn parse_expiry(text: &str) -> Option<Timestamp> {
    const LAST: i64 = 253_370_678_400_000_000;
    let in_utc = || {
        TimeZone::UTC
            .to_timestamp(text.parse::<DateTime>().ok()?)
            .ok()
    };
    // A zone's name alone, as in `[Europe/Berlin]`, would be ignored.
    let time = text
        .parse()
        .ok()
        .or_else(|| in_utc().filter(|_| !text.contains('[')))?;
    let micros = Some(time.as_microsecond()).filter(|micros| (0..=LAST).contains(micros))?;
    Timestamp::from_microsecond(micros).ok()
}

/// Why the value is probably not meant as the exact text that it would be stored as.
pub(super) fn doubt_about(caller: &Caller) -> Option<String> {
    let CallerValue::Exact(value) = &caller.value else {
        return None;
    };
    let is_total = |label| value.trim_end_matches(':').eq_ignore_ascii_case(label);
    if ["total", "totals", "grand total", "sum"]
        .into_iter()
        .any(is_total)
    {
        Some("this looks like a row of totals; delete it".into())
    } else {
        caller.check_address().err().map(|error| error.to_string())
    }
}
