//! What a file asks for, in 32 bytes a row, so that a million rows fit beside a running service.

use std::collections::{BTreeMap, BTreeSet};

use super::identity::hashed;
use crate::admin::error::{Error, Result};
use crate::admin::progress::Meter;
use crate::engine::callers::CallerSpec;
use crate::source::csv::{CsvFile, Fault, Offset};

/// A file with the wrong columns has a fault on every line.
const MAX_FAULTS: usize = 10;

pub struct Plan {
    /// One for each caller, in the order of `identity`.
    rows: Vec<Wanted>,
    /// The file's entries in each of its domains.
    pub scopes: BTreeMap<String, BTreeSet<String>>,
}

pub struct Wanted {
    identity: [u8; 16],
    content: [u8; 7],
    pub state: State,
    pub offset: Offset,
}

/// Where the table has several spellings of a caller, the greatest state counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    New,
    Unchanged,
    Changed,
}

impl Plan {
    /// Checks the whole file. A row that repeats another counts once.
    pub fn read(file: &mut CsvFile, meter: &Meter) -> Result<Self> {
        let (mut rows, mut scopes) = (Vec::new(), BTreeMap::<_, BTreeSet<_>>::new());
        let mut faults = Faults::default();
        while let Some((offset, row)) = file.next() {
            meter.advance(1);
            match row {
                Ok(spec) => {
                    rows.push(Wanted {
                        identity: identity(&spec),
                        content: content(&spec),
                        state: State::New,
                        offset,
                    });
                    scopes
                        .entry(spec.domain().to_owned())
                        .or_default()
                        .insert(spec.entry);
                }
                Err(why) => faults.add(|| file.fault(offset, why)),
            }
        }
        rows.sort_unstable_by_key(|row| (row.identity, row.offset));
        rows.dedup_by(|later, first| {
            if later.identity == first.identity && later.content != first.content {
                faults.add(|| {
                    let line = file.line(first.offset);
                    file.fault(
                        later.offset,
                        format!("line {line} has the same caller, but says otherwise"),
                    )
                });
            }
            later.identity == first.identity
        });
        faults.into_result().map(|()| Self { rows, scopes })
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn covers(&self, row: &CallerSpec) -> bool {
        self.scopes
            .get(row.domain())
            .is_some_and(|entries| entries.contains(&row.entry))
    }

    /// The file's row for the caller that `stored` is.
    pub fn find(&mut self, stored: &CallerSpec) -> Option<&mut Wanted> {
        let at = self
            .rows
            .binary_search_by_key(&identity(stored), |row| row.identity);
        self.rows.get_mut(at.ok()?)
    }

    pub fn count(&self, state: State) -> usize {
        self.rows.iter().filter(|row| row.state == state).count()
    }

    /// The rows that the table lacks, in the file's order.
    pub fn into_missing(self) -> Vec<Offset> {
        let missing = self.rows.iter().filter(|row| row.state == State::New);
        let mut offsets = Vec::from_iter(missing.map(|row| row.offset));
        offsets.sort_unstable();
        offsets
    }
}

impl Wanted {
    pub fn is_met_by(&self, stored: &CallerSpec) -> bool {
        stored
            .validate()
            .is_ok_and(|caller| content(&caller.to_spec()) == self.content)
    }
}

/// It is the same for all the spellings of one caller.
pub fn identity(spec: &CallerSpec) -> [u8; 16] {
    digest([spec.domain(), &spec.entry, &hashed(&spec.value)])
}

/// The order of the added entries means nothing.
fn content(spec: &CallerSpec) -> [u8; 7] {
    let mut adds = Vec::from_iter(spec.adds.iter().map(String::as_str));
    adds.sort_unstable();
    let end = spec.expires_at.map(|time| time.to_string());
    digest(adds.into_iter().chain(end.as_deref()))
}

/// No part holds a line break.
fn digest<'a, const N: usize>(parts: impl IntoIterator<Item = &'a str>) -> [u8; N] {
    let (mut hasher, mut digest) = (blake3::Hasher::new(), [0; N]);
    for part in parts {
        hasher.update(part.as_bytes()).update(b"\n");
    }
    hasher.finalize_xof().fill(&mut digest);
    digest
}

#[derive(Default)]
struct Faults {
    first: Vec<Fault>,
    count: usize,
}

impl Faults {
    fn add(&mut self, fault: impl FnOnce() -> Fault) {
        self.count += 1;
        if self.first.len() < MAX_FAULTS {
            self.first.push(fault());
        }
    }

    fn into_result(mut self) -> Result<()> {
        self.first.sort_by_key(|fault| fault.line);
        let mut lines = Vec::from_iter(self.first.iter().map(Fault::to_string));
        match self.count {
            0 => return Ok(()),
            1..=MAX_FAULTS => {}
            count => lines.push(format!("and {} more", count - MAX_FAULTS)),
        }
        Err(Error::Invalid(lines.join("\n")))
    }
}
