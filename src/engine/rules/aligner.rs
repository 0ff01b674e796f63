//! A rule's `time_zone` and `starts_at`, each of which is stated or taken from an entry of the call.

use std::str::FromStr;

use super::{Entry, Inherited};
use crate::engine::bucket::{Alignment, Anchor, Zone};

/// No zone's name and no time is longer.
const MAX_VALUE_BYTES: usize = 64;

/// A field, its text, and what to write in its place.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{0}` cannot be {1:?}: {2}")]
pub struct BadAlignment(&'static str, String, String);

#[derive(Debug)]
pub struct Aligner {
    zone: Source<Zone>,
    anchor: Source<Anchor>,
}

#[derive(Debug)]
enum Source<T> {
    Stated(Option<T>),
    Entry(Box<str>),
}

impl Aligner {
    pub(super) fn new(fields: &Inherited) -> Result<Self, BadAlignment> {
        Ok(Self {
            zone: Source::new("time_zone", fields.time_zone.as_deref())?,
            anchor: Source::new("starts_at", fields.starts_at.as_deref())?,
        })
    }

    /// The keys of the entries that it reads.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.zone.key().into_iter().chain(self.anchor.key())
    }

    pub(super) fn reads_entries(&self) -> bool {
        self.keys().next().is_some()
    }

    /// Also says whether an entry was missing or unreadable. Its field then counts as left out.
    pub fn alignment(&self, entries: &[Entry]) -> (Alignment, bool) {
        let ((zone, lacks_zone), (anchor, lacks_anchor)) =
            (self.zone.value(entries), self.anchor.value(entries));
        let otherwise = if self.reads_entries() {
            Zone::UTC
        } else {
            Zone::NONE
        };
        let alignment = Alignment::new(zone.unwrap_or(otherwise), anchor);
        (alignment, lacks_zone || lacks_anchor)
    }
}

impl<T: Copy + FromStr<Err: ToString>> Source<T> {
    fn new(field: &'static str, text: Option<&str>) -> Result<Self, BadAlignment> {
        let Some(text) = text.map(str::trim) else {
            return Ok(Self::Stated(None));
        };
        let bad = |advice: String| BadAlignment(field, text.to_owned(), advice);
        match text.strip_prefix('$') {
            Some(key) if key.is_empty() || key.contains([' ', '{', '(']) => Err(bad(
                "write `$` and the key of an entry, such as $billing_start".into(),
            )),
            Some(key) => Ok(Self::Entry(key.into())),
            None => match text.parse() {
                Ok(value) => Ok(Self::Stated(Some(value))),
                Err(error) => Err(bad(error.to_string() + ", or $KEY to take it from an entry")),
            },
        }
    }

    fn key(&self) -> Option<&str> {
        match self {
            Self::Stated(_) => None,
            Self::Entry(key) => Some(key),
        }
    }

    fn value(&self, entries: &[Entry]) -> (Option<T>, bool) {
        let key = match self {
            Self::Stated(value) => return (*value, false),
            Self::Entry(key) => key.as_bytes(),
        };
        let entry = entries.iter().find(|entry| entry.key == key);
        let text = entry.filter(|entry| entry.value.len() <= MAX_VALUE_BYTES);
        let value = text.and_then(|entry| str::from_utf8(&entry.value).ok()?.parse().ok());
        (value, value.is_none())
    }
}
