//! Finds a file's separator and header, and reads what each column holds.

use csv::StringRecord;

use super::cell::{Cell, literal};
use super::records::{Fault, Offset, Records, filled, is_comment};
use crate::engine::callers::CallerValue;

/// A row with many empty cells is as long as one with none, so this bounds an export's size.
pub const MAX_COLUMNS: usize = 1000;
/// How far down the header may be, in rows that are not blank.
const MAX_TITLE_ROWS: usize = 10;
/// The rows that decide the separator.
const SAMPLE_ROWS: usize = 50;
/// Names that mean something other than a key. `adds` is what a dump of the table would have.
const RESERVED: [&str; 5] = ["entry", "value", "domain", "expires_at", "adds"];

const NO_HEADER: &str = "this is not a header; name the entry and then the added keys, \
    as in key,customer,plan. For a plain list, give --entry";
const NO_LIST: &str = "this is not a header, and a plain list has only one value on a line; \
    remove the rest of each line, or add a header that names every column";
/// What the name of an entry commonly ends in. Any other word may be an API key.
const ENTRY_WORDS: &str = "key keys apikey token id user username email customer client tenant \
    account org host address addresses ip ips cidr";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Column {
    Unnamed,
    Entry,
    Value,
    Domain,
    ExpiresAt,
    Adds(String),
}

pub struct Header {
    pub separator: u8,
    pub columns: Vec<Column>,
    /// `None` if a column has it.
    pub entry: Option<String>,
    /// Where the rows start.
    pub end: Offset,
    /// As it was written. It is empty for a plain list.
    pub cells: StringRecord,
}

struct Row {
    start: Offset,
    end: Offset,
    cells: StringRecord,
}

/// The first rows, as one separator splits them.
struct Sample<'a> {
    text: &'a str,
    separator: u8,
    rows: Vec<Row>,
}

impl Header {
    /// `entry` picks the column of that name, or else renames the first.
    pub fn find(text: &str, entry: Option<&str>) -> Result<Self, Fault> {
        let hint = text.trim_start_matches('"').as_bytes().first_chunk::<5>();
        let (separators, start) = match hint {
            Some([name @ .., stated])
                if b"sep=".eq_ignore_ascii_case(name) && stated.is_ascii() =>
            {
                (vec![*stated], text.find(['\r', '\n']).unwrap_or(text.len()))
            }
            _ => (b",;\t|".to_vec(), 0),
        };
        let samples = separators
            .iter()
            .map(|&separator| Sample::new(text, start, separator));
        let samples: Vec<_> = samples.collect();
        // A title or a cell may hold another separator, but only the true one splits most rows.
        let most = samples.iter().map(Sample::split_rows).max();
        let likely = samples
            .iter()
            .filter(|sample| Some(sample.split_rows()) == most);
        let headers = likely.map(|sample| sample.header(entry));
        headers
            .reduce(|first, next| first.or_else(|fault| next.or(Err(fault))))
            .unwrap_or_else(|| Err(Fault::at(b"", 0, NO_HEADER)))
    }

    pub fn is_list(&self) -> bool {
        self.named().count() == 1
    }

    pub fn named(&self) -> impl Iterator<Item = &Column> {
        self.columns
            .iter()
            .filter(|column| **column != Column::Unnamed)
    }
}

impl<'a> Sample<'a> {
    fn new(text: &'a str, start: Offset, separator: u8) -> Self {
        let mut records = Records::new(text, separator).starting_at(start);
        let rows = std::iter::from_fn(|| {
            let mut cells = StringRecord::new();
            let start = records.read(&mut cells)?;
            let end = records.position();
            Some(Row { start, end, cells })
        });
        let rows = rows.filter(|row| !is_comment(&row.cells));
        Self {
            text,
            separator,
            rows: rows.take(SAMPLE_ROWS).collect(),
        }
    }

    fn split_rows(&self) -> usize {
        self.rows.iter().filter(|row| row.cells.len() > 1).count()
    }

    fn fault(&self, row: &Row, message: impl ToString) -> Fault {
        Fault::at(self.text.as_bytes(), row.start, message)
    }

    fn header(&self, entry: Option<&str>) -> Result<Header, Fault> {
        let Some(first) = self.rows.first() else {
            return Err(Fault::at(b"", 0, "the file is empty"));
        };
        let is_wide = |row: &Row| filled(&row.cells) > 1;
        // A title is narrower than the header. And if no wide row follows, this is a list with a
        // stray cell, whose first values must not be taken for titles.
        let heads_a_table = |&(at, row): &(usize, &Row)| {
            let (above, below) = (&self.rows[..at], &self.rows[at + 1..]);
            is_wide(row)
                && row.has_names()
                && above
                    .iter()
                    .all(|title| filled(&title.cells) < filled(&row.cells))
                && (above.is_empty() || below.iter().any(is_wide))
        };
        let mut top = self.rows.iter().take(MAX_TITLE_ROWS + 1).enumerate();
        if let Some((_, row)) = top.find(heads_a_table) {
            return self.read(row, entry);
        }
        match self.rows.iter().filter(|row| is_wide(row)).count() * 2 > self.rows.len() {
            true => Err(self.fault(
                self.rows.iter().find(|row| is_wide(row)).unwrap_or(first),
                entry.map_or(NO_HEADER, |_| NO_LIST),
            )),
            false => self.header_of_list(first, entry),
        }
    }

    /// In one column a title, a name and a value can look alike, so this takes more care.
    fn header_of_list(&self, first: &Row, entry: Option<&str>) -> Result<Header, Fault> {
        let top = &self.rows[..self.rows.len().min(MAX_TITLE_ROWS + 2)];
        let before_addresses = top.iter().position(Row::is_address);
        let before_addresses = before_addresses.and_then(|at| top.get(at.checked_sub(1)?));
        let before_addresses = before_addresses.filter(|row| row.names_addresses());
        if let Some(entry) = entry {
            let names_it = |row: &&Row| name(row.first()).is_some_and(|name| name == entry);
            return match top.iter().find(names_it).or(before_addresses) {
                Some(row) => self.read(row, Some(entry)),
                None => Ok(Header {
                    separator: self.separator,
                    columns: vec![Column::Value],
                    entry: Some(entry.to_owned()),
                    end: first.start,
                    cells: StringRecord::new(),
                }),
            };
        }
        match (before_addresses, top) {
            (Some(row), _) => self.read(row, None),
            _ if !first.has_names() => Err(self.fault(first, NO_HEADER)),
            (_, [_, second, ..]) if second.has_names() => Err(self.fault(
                first,
                "this may be a title, a header or a value; name the entry with --entry",
            )),
            _ => self.read(first, None),
        }
    }

    fn read(&self, row: &Row, entry: Option<&str>) -> Result<Header, Fault> {
        let mut columns: Vec<_> = row.cells.iter().map(column).collect();
        columns.truncate(
            columns
                .iter()
                .rposition(|c| *c != Column::Unnamed)
                .map_or(0, |at| at + 1),
        );
        if columns.len() > MAX_COLUMNS {
            return Err(self.fault(row, format!("there are more than {MAX_COLUMNS} columns")));
        }
        let entry = name_entry(&mut columns, row, entry).map_err(|why| self.fault(row, why))?;
        for (number, column) in (1..).zip(&columns) {
            if *column != Column::Unnamed && columns[..number - 1].contains(column) {
                return Err(self.fault(
                    row,
                    format!("column {number} has the name of an earlier one"),
                ));
            }
        }
        if row
            .cells
            .iter()
            .any(|cell| name(cell).is_some_and(|name| name == "adds"))
        {
            return Err(self.fault(
                row,
                "give each added key a column of its own, in place of `adds`",
            ));
        }
        Ok(Header {
            separator: self.separator,
            columns,
            entry,
            end: row.end,
            cells: row.cells.clone(),
        })
    }
}

impl Row {
    fn first(&self) -> &str {
        let mut cells = self.cells.iter().map(str::trim);
        cells.find(|cell| !cell.is_empty()).unwrap_or_default()
    }

    fn is_address(&self) -> bool {
        matches!(self.first().parse(), Ok(CallerValue::Range(_)))
    }

    /// Any other word above an address may be a value, such as a host's name.
    fn names_addresses(&self) -> bool {
        let name = name(self.first()).unwrap_or_default();
        let mut words = name.split(['_', '-', '/']);
        words.any(|word| ["address", "addresses", "ip", "cidr"].contains(&word))
    }

    /// A wrong guess would lose a row, or show an API key as a name or as an added entry.
    fn check_first_is_entry(&self, given: Option<&str>) -> Result<(), &'static str> {
        let Some(first) = name(self.first()) else {
            return Ok(());
        };
        let sought = last_word(given.unwrap_or("key"));
        let is_sought = |name: &str| last_word(name).eq_ignore_ascii_case(sought);
        if is_sought(&first) {
            Ok(())
        } else if self
            .cells
            .iter()
            .filter_map(name)
            .any(|name| is_sought(&name))
        {
            Err("a later column may hold the callers; give the name of their column as --entry")
        } else if is_common_entry(&first) {
            Ok(())
        } else {
            Err(
                "this may be a header or a caller; add a header such as key,customer,plan, \
                 or, if it is one, give the name of the callers' column as --entry",
            )
        }
    }

    /// An API key has digits and an entry's name has none, which tells a file without a header.
    fn has_names(&self) -> bool {
        let is_name = |cell| !matches!(Cell::read(cell), Cell::Plain(_)) || name(cell).is_some();
        self.cells.iter().all(is_name) && !has_digits(Cell::read(self.first()))
    }
}

fn last_word(name: &str) -> &str {
    name.rsplit(['_', '-', '/', '.', ':'])
        .next()
        .unwrap_or(name)
}

fn is_common_entry(name: &str) -> bool {
    ENTRY_WORDS.split(' ').any(|word| word == last_word(name))
}

fn has_digits(cell: Cell) -> bool {
    matches!(cell, Cell::Plain(text) if text.contains(|c: char| c.is_ascii_digit()))
}

/// The key that a cell of the header stands for: `Billing Start` is `billing_start`.
fn name(cell: &str) -> Option<String> {
    let is_in_name = |c: char| c.is_alphanumeric() || c.is_whitespace() || "_-.:/".contains(c);
    let cell = cell.trim();
    let starts_well = cell.starts_with(|c: char| c.is_alphabetic() || c == ':' || c == '_');
    (starts_well && cell.chars().all(is_in_name)).then(|| {
        Vec::from_iter(cell.split_whitespace())
            .join("_")
            .to_lowercase()
    })
}

fn column(cell: &str) -> Column {
    match (Cell::read(cell), name(cell)) {
        (Cell::Literal(key), _) => Column::Adds(key),
        (_, None) => Column::Unnamed,
        (_, Some(name)) => match name.as_str() {
            "entry" => Column::Entry,
            "value" => Column::Value,
            "domain" => Column::Domain,
            "expires_at" => Column::ExpiresAt,
            _ => Column::Adds(name),
        },
    }
}

/// Marks the column of values, and gives their entry unless a column has that too.
fn name_entry(
    columns: &mut [Column],
    row: &Row,
    given: Option<&str>,
) -> Result<Option<String>, &'static str> {
    let are_columns = [Column::Entry, Column::Value].map(|column| columns.contains(&column));
    let is_given = |column: &Column| matches!((column, given), (Column::Adds(key), Some(given)) if key.eq_ignore_ascii_case(given));
    let named = columns.iter().position(is_given);
    let at = named.or_else(|| columns.iter().position(|column| *column != Column::Unnamed));
    let first = at.map(|at| &mut columns[at]);
    if matches!(
        (are_columns, named, &first),
        ([false, false], None, Some(Column::Adds(_)))
    ) {
        row.check_first_is_entry(given)?;
    }
    match (are_columns, first, given) {
        ([true, true], _, None) => Ok(None),
        ([true, true], _, Some(_)) => Err("the file has a column `entry`, so leave out --entry"),
        ([false, false], Some(first @ Column::Adds(_)), _)
        | ([false, _], Some(first @ Column::Value), Some(_)) => {
            match (std::mem::replace(first, Column::Value), given) {
                (Column::Adds(name), None) => Ok(Some(name)),
                _ => Ok(given.map(str::to_owned)),
            }
        }
        _ => Err(
            "the first column must name the entry, or else the file needs both `entry` and `value`; \
             for a key that is named entry, value, domain or expires_at, put ' before the name",
        ),
    }
}

/// The cell of a header that reads back as `key`.
pub fn written(key: &str, is_entry: bool) -> String {
    let is_plain = name(key).is_some_and(|name| name == key)
        && !RESERVED.contains(&key)
        && match is_entry {
            true => is_common_entry(key) && !has_digits(Cell::Plain(key)),
            false => last_word(key) != "key",
        };
    match is_plain {
        true => key.to_owned(),
        false => literal(key),
    }
}
