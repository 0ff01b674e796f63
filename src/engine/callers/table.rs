//! The callers of one source, in memory. It holds digests of values, never the values.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::quality::FixedState;
use foldhash::{HashMap, HashSet};
use ipnet::IpNet;
use jiff::Timestamp;

use super::error::CallerError;
use super::shards::{Item, Shards, ShardsEdit};
use super::spec::{Caller, CallerSpec};
use super::value::{CallerValue, row_digest, sha256};
use crate::engine::rules::{OverBudget, WorkBudget, addresses};

/// A probe that misses the cache.
const STEPS_A_PROBE: usize = 100;
/// SHA-256 on a processor with no instructions for it.
const STEPS_A_HASHED_BYTE: usize = 4;
/// Ends each stored value. No valid value has a control character.
const END: u8 = b'\n';

/// Immutable. Each item's tag is the place of its added keys in `key_lists`, and its bytes are its
/// expiry and then its added values.
#[derive(Clone, Default)]
pub struct CallerTable {
    /// Rows of exact text and of digests, which are found alike, by `RowId`.
    texts: Shards<u64>,
    /// Found by column and range.
    ranges: Shards<(IpNet, RowId)>,
    rejected: Shards<(u64, CallerError)>,
    names: Arc<Names>,
}

/// What many rows have in common. An edit only adds to it.
#[derive(Clone, Default)]
struct Names {
    domains: HashMap<Box<str>, Columns>,
    key_lists: Vec<Arc<[Box<str>]>>,
    /// By the keys, each followed by `END`.
    key_list_places: HashMap<Box<[u8]>, u32>,
}

/// By the key of the entry.
pub(super) type Columns = HashMap<Box<[u8]>, Column>;

/// The rows of one domain and one entry.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Column {
    seed: u64,
    has_texts: bool,
    /// A bit for each prefix length that its ranges have, for IPv4 and for IPv6. A length of 0 has
    /// none, and is always tried.
    lengths: [Option<u128>; 2],
}

/// Names a row without its value. Rows that spell a value as text and as its digest have one name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RowName {
    pub domain: String,
    pub entry: String,
    pub digest: [u8; 32],
}

/// A `RowName` in 128 bits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct RowId {
    hash: u64,
    digest_start: u64,
}

/// A row that a lookup found.
#[derive(Clone, Copy)]
pub(super) struct Row<'a> {
    /// The prefix length of its range. Text is narrower than any.
    pub narrowness: u8,
    keys: &'a [Box<str>],
    /// Unix microseconds.
    expires_at: i64,
    values: &'a [u8],
}

pub struct TableEdit {
    texts: ShardsEdit<u64>,
    ranges: ShardsEdit<(IpNet, RowId)>,
    rejected: ShardsEdit<(u64, CallerError)>,
    names: Arc<Names>,
    scratch: Vec<u8>,
}

impl RowName {
    pub fn of(spec: &CallerSpec) -> Self {
        Self {
            domain: spec.domain().to_owned(),
            entry: spec.entry.clone(),
            digest: row_digest(&spec.value),
        }
    }
}

impl RowId {
    fn new(seed: u64, digest: &[u8; 32]) -> Self {
        Self {
            hash: FixedState::default().hash_one((seed, digest)),
            digest_start: u64::from_be_bytes(digest.as_chunks().0[0]),
        }
    }
}

fn column_seed(domain: &str, entry: &str) -> u64 {
    FixedState::default().hash_one((domain, entry))
}

fn range_hash(seed: u64, range: IpNet) -> u64 {
    FixedState::default().hash_one((seed, range))
}

fn family(range: IpNet) -> usize {
    usize::from(range.addr().is_ipv6())
}

fn length_bit(length: u8) -> u128 {
    length.checked_sub(1).map_or(0, |shift| 1 << shift)
}

impl<'a> Row<'a> {
    pub fn adds(self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
        let keys = self.keys.iter().map(|key| key.as_bytes());
        keys.zip(self.values.split(|&byte| byte == END))
    }

    pub fn count(self) -> usize {
        self.keys.len()
    }
}

impl CallerTable {
    pub fn of<'a>(specs: impl IntoIterator<Item = &'a CallerSpec>) -> Self {
        let mut edit = Self::default().without(&HashSet::default());
        specs.into_iter().for_each(|spec| edit.insert(spec));
        edit.finish()
    }

    /// The valid rows, expired or not.
    pub fn count(&self) -> usize {
        self.texts.len() + self.ranges.len()
    }

    pub fn rejected_count(&self) -> usize {
        self.rejected.len()
    }

    /// Each invalid row, as the first four bytes of its digest and what is wrong with it.
    pub fn rejected(&self) -> impl Iterator<Item = (u32, CallerError)> {
        let keys = self.rejected.iter().map(|item| item.key);
        keys.map(|(digest_start, error)| ((digest_start >> 32) as u32, error))
    }

    /// Begins a copy that lacks these rows, to which their new versions can be added.
    pub fn without(&self, rows: &HashSet<RowName>) -> TableEdit {
        let mut edit = TableEdit {
            texts: self.texts.edit(),
            ranges: self.ranges.edit(),
            rejected: self.rejected.edit(),
            names: self.names.clone(),
            scratch: Vec::new(),
        };
        let mut maybe_ranges = HashSet::default();
        for RowName {
            domain,
            entry,
            digest,
        } in rows
        {
            let id = RowId::new(column_seed(domain, entry), digest);
            edit.texts.remove(id.hash, |start| start == id.digest_start);
            edit.rejected
                .remove(id.hash, |(start, _)| start == id.digest_start);
            let column = self
                .columns(domain)
                .and_then(|all| all.get(entry.as_bytes()));
            if column.is_some_and(|column| column.lengths != [None; 2]) {
                maybe_ranges.insert(id);
            }
        }
        // A digest does not tell which range it is of. This takes about a millisecond for 100,000.
        if !maybe_ranges.is_empty() {
            for item in self
                .ranges
                .iter()
                .filter(|item| maybe_ranges.contains(&item.key.1))
            {
                edit.ranges.remove(item.hash, |key| key == item.key);
            }
        }
        edit
    }

    pub(super) fn columns(&self, domain: &str) -> Option<&Columns> {
        self.names.domains.get(domain)
    }

    /// The narrowest row for this value that has not expired.
    pub(super) fn find(
        &self,
        column: &Column,
        value: &[u8],
        now: Timestamp,
        budget: &mut WorkBudget,
    ) -> Result<Option<Row<'_>>, OverBudget> {
        budget.spend(2 * STEPS_A_PROBE + STEPS_A_HASHED_BYTE * value.len())?;
        if column.has_texts {
            let id = RowId::new(column.seed, &sha256(value));
            let items = self
                .texts
                .get(id.hash)
                .filter(|item| item.key == id.digest_start);
            if let Some(row) = self.pick(items, u8::MAX, now) {
                return Ok(Some(row));
            }
        }
        let address = (column.lengths != [None; 2])
            .then(|| addresses(value))
            .flatten();
        let Some((address, lengths)) =
            address.and_then(|at| Some((at, column.lengths[family(at)]?)))
        else {
            return Ok(None);
        };
        let is_in_use = |&length: &u8| length == 0 || lengths & length_bit(length) != 0;
        for length in (0..=address.prefix_len()).rev().filter(is_in_use) {
            budget.spend(STEPS_A_PROBE)?;
            let range = IpNet::new_assert(address.addr(), length).trunc();
            let items = self.ranges.get(range_hash(column.seed, range));
            if let Some(row) = self.pick(items.filter(|item| item.key.0 == range), length, now) {
                return Ok(Some(row));
            }
        }
        Ok(None)
    }

    /// Among rows that spell one value, every replica must pick the same.
    fn pick<'a, K>(
        &'a self,
        items: impl Iterator<Item = Item<'a, K>>,
        narrowness: u8,
        now: Timestamp,
    ) -> Option<Row<'a>> {
        let rows = items.filter_map(|item| self.row(&item, narrowness));
        let live = rows.filter(|row| row.expires_at > now.as_microsecond());
        live.min_by(|a, b| a.adds().cmp(b.adds()))
    }

    fn row<'a, K>(&'a self, item: &Item<'a, K>, narrowness: u8) -> Option<Row<'a>> {
        let (expires_at, values) = item.bytes.split_first_chunk()?;
        Some(Row {
            narrowness,
            keys: self.names.key_lists.get(item.tag as usize)?,
            expires_at: i64::from_ne_bytes(*expires_at),
            values,
        })
    }

    pub(super) fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        let texts = self
            .texts
            .iter()
            .filter_map(|item| self.row(&item, u8::MAX));
        let ranges = self.ranges.iter();
        texts.chain(ranges.filter_map(|item| self.row(&item, item.key.0.prefix_len())))
    }
}

impl TableEdit {
    /// An invalid row is kept only as a count and a reason.
    pub fn insert(&mut self, spec: &CallerSpec) {
        let seed = column_seed(spec.domain(), &spec.entry);
        let id = RowId::new(seed, &row_digest(&spec.value));
        let caller = match spec.validate() {
            Ok(caller) => caller,
            Err(error) => {
                let key = (id.digest_start, error);
                return self.rejected.insert(Item {
                    hash: id.hash,
                    key,
                    tag: 0,
                    bytes: &[],
                });
            }
        };
        self.note_column(seed, &caller);
        let tag = self.key_list_place(&caller);

        let expires_at = caller
            .expires_at
            .map_or(i64::MAX, Timestamp::as_microsecond);
        self.scratch.clear();
        self.scratch.extend(expires_at.to_ne_bytes());
        push_ended(
            &mut self.scratch,
            caller.adds.iter().map(|&(_, value)| value),
        );
        let bytes = &self.scratch;
        match caller.value {
            CallerValue::Range(range) => {
                let (hash, key) = (range_hash(seed, range), (range, id));
                self.ranges.insert(Item {
                    hash,
                    key,
                    tag,
                    bytes,
                });
            }
            CallerValue::Exact(_) | CallerValue::Digest(_) => {
                let (hash, key) = (id.hash, id.digest_start);
                self.texts.insert(Item {
                    hash,
                    key,
                    tag,
                    bytes,
                });
            }
        }
    }

    fn note_column(&mut self, seed: u64, caller: &Caller) {
        let (columns, entry) = (
            self.names.domains.get(caller.domain),
            caller.entry.as_bytes(),
        );
        let known = columns.and_then(|columns| columns.get(entry)).copied();
        let mut column = Column {
            seed,
            ..known.unwrap_or_default()
        };
        match caller.value {
            CallerValue::Range(range) => {
                *column.lengths[family(range)].get_or_insert(0) |= length_bit(range.prefix_len());
            }
            CallerValue::Exact(_) | CallerValue::Digest(_) => column.has_texts = true,
        }
        if known != Some(column) {
            let domains = &mut Arc::make_mut(&mut self.names).domains;
            let columns = domains.entry(caller.domain.into()).or_default();
            columns.insert(entry.into(), column);
        }
    }

    fn key_list_place(&mut self, caller: &Caller) -> u32 {
        let keys = || caller.adds.iter().map(|&(key, _)| key);
        self.scratch.clear();
        push_ended(&mut self.scratch, keys());
        if let Some(&place) = self.names.key_list_places.get(&*self.scratch) {
            return place;
        }
        let names = Arc::make_mut(&mut self.names);
        let place = names.key_lists.len() as u32;
        names.key_lists.push(keys().map(Box::from).collect());
        names
            .key_list_places
            .insert(self.scratch.as_slice().into(), place);
        place
    }

    pub fn finish(self) -> CallerTable {
        CallerTable {
            texts: self.texts.finish(),
            ranges: self.ranges.finish(),
            rejected: self.rejected.finish(),
            names: self.names,
        }
    }
}

fn push_ended<'a>(bytes: &mut Vec<u8>, texts: impl Iterator<Item = &'a str>) {
    for text in texts {
        bytes.extend_from_slice(text.as_bytes());
        bytes.push(END);
    }
}
