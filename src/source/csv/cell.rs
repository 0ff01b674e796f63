//! One cell. A leading `'` makes the rest literal, as it does when typed into a spreadsheet.

use std::borrow::Cow;

/// With the full-width forms, which some spreadsheets accept.
const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
/// From this many digits on, a spreadsheet saves a number as 1.23E+11.
const LONG_NUMBER: usize = 12;

#[derive(Debug, PartialEq, Eq)]
pub enum Cell<'a> {
    Blank,
    /// Without its outer spaces.
    Plain(&'a str),
    Literal(String),
}

impl<'a> Cell<'a> {
    pub fn read(text: &'a str) -> Self {
        match (text.trim_start().strip_prefix('\''), text.trim()) {
            (Some(rest), _) => Self::Literal(rest.replace(";'", ";")),
            (None, "") => Self::Blank,
            (None, plain) => Self::Plain(plain),
        }
    }

    /// Fails if a spreadsheet seems to have changed the text.
    pub fn into_text(self) -> Result<Option<Cow<'a, str>>, &'static str> {
        match self {
            Self::Blank => Ok(None),
            Self::Plain(text) => damage(text).map_or(Ok(Some(text.into())), Err),
            Self::Literal(text) => Ok(Some(text.into())),
        }
    }
}

/// Where the separator is `;`, a spreadsheet splits our rows there in spite of the quotes. So what
/// follows a `;` is marked as text too.
pub fn literal(text: &str) -> String {
    format!("'{}", text.replace(';', ";'"))
}

/// The cell that reads back as `text`, and that a spreadsheet neither runs nor rounds.
pub fn written(text: &str) -> Cow<'_, str> {
    let is_number = text.len() > 1 && text.bytes().all(|byte| byte.is_ascii_digit());
    let is_safe = Cell::read(text) == Cell::Plain(text)
        && damage(text).is_none()
        && !text.starts_with(FORMULA_STARTS)
        && !text.starts_with(['#', '"'])
        && !text.contains(';')
        && !(is_number && (text.starts_with('0') || text.len() >= LONG_NUMBER));
    match is_safe {
        true => text.into(),
        false => literal(text).into(),
    }
}

/// What a spreadsheet has made of the text, if it cannot be what its author typed.
fn damage(text: &str) -> Option<&'static str> {
    if text.starts_with('=') {
        Some("holds a formula; save its result instead")
    } else if text == "#N/A" || (text.starts_with('#') && text.ends_with(['!', '?'])) {
        Some("holds a spreadsheet's error, such as #N/A; correct the formula")
    } else if text.contains('\u{feff}') {
        Some("holds a byte order mark, as where two files were joined; import them one by one")
    } else if is_scientific(text) {
        Some(
            "holds a number that a spreadsheet has shortened, such as 1.23E+15; \
             format the column as text, and enter it again",
        )
    } else if has_thousands(text) {
        Some(
            "holds a number with its thousands set apart, such as 1,234; format the column as text",
        )
    } else if is_local_date(text) {
        Some("holds a date in a local form, such as 01/02/2027; write it as YYYY-MM-DD")
    } else {
        None
    }
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

fn is_scientific(text: &str) -> bool {
    text.split_once('+').is_some_and(|(start, exponent)| {
        let mantissa = start.strip_suffix(['E', 'e']).unwrap_or_default();
        is_digits(exponent) && mantissa.split(['.', ',']).all(is_digits)
    })
}

/// Points are let through, as in an address or a version.
fn has_thousands(text: &str) -> bool {
    let mut groups = text.split([',', '\'', '’', '\u{a0}', '\u{202f}']);
    let starts_well = groups
        .next()
        .is_some_and(|first| first.len() <= 3 && is_digits(first));
    starts_well && text.len() > 3 && groups.all(|group| group.len() == 3 && is_digits(group))
}

/// Such as 1/2/27, 01.02.2027 10:30, 2027/02/01 or 1-Feb-27, but not a version such as 1.2.30.
fn is_local_date(text: &str) -> bool {
    if !text.starts_with(|c: char| c.is_ascii_digit()) {
        return false;
    }
    let date = text.split(' ').next().unwrap_or_default();
    ['/', '.', '-'].into_iter().any(|separator| {
        let mut parts = date.split(separator);
        let [Some(first), Some(month), Some(last), None] = [(); 4].map(|()| parts.next()) else {
            return false;
        };
        let is_named = month.len() == 3 && month.chars().all(char::is_alphabetic);
        let has_month = is_named || (is_digits(month) && month.len() <= 2);
        let has_year = match (first.len(), last.len(), separator) {
            (1..=2, 4, _) | (4, 1..=2, '/') | (1..=2, 2, '/' | '-') => true,
            (2, 2, '.') => month.len() == 2,
            _ => false,
        };
        has_month && has_year && is_digits(first) && is_digits(last)
    })
}
