//! One event, as it is written.

use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

use crate::engine::bucket::{BucketId, Wait};
use crate::engine::rules::{Entry, addresses};
use crate::engine::{Call, Descriptor, Verdict};
use crate::stats::text::printable;

/// A domain, a key or a value is cut after this many bytes.
pub const MAX_TEXT_BYTES: usize = 256;
/// What is recorded in place of an API key.
pub const HIDDEN: &str = "(hidden)";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Denied,
    ShadowDenied,
    LockedOut,
    NearLimit,
}

/// What one rule did to one bucket, `count` times. The details are those of the first time.
/// Its fields are the columns of `rategate.events`, which `docs/events.md` describes.
#[derive(Debug, Serialize)]
pub struct Event {
    pub id: String,
    pub kind: EventKind,
    pub first_at: Timestamp,
    pub last_at: Timestamp,
    pub count: u64,
    pub domain: String,
    pub rule: String,
    pub bucket: Option<String>,
    pub caller: Vec<String>,
    pub entries: Vec<String>,
    pub used: Option<u64>,
    pub capacity: Option<u64>,
    pub until: Option<Timestamp>,
    pub degraded: bool,
    pub replica: String,
    /// What a search finds it by.
    #[serde(skip)]
    pub(super) digests: Vec<i64>,
    /// About how many kilobytes it takes up, and more if its call had long values to digest.
    #[serde(skip)]
    pub(super) weight: usize,
}

/// A verdict that is worth an event.
pub(super) struct Occurrence<'a> {
    pub call: &'a Call,
    pub verdict: &'a Verdict<'a>,
    pub degraded: bool,
    pub replica: &'a str,
}

impl Event {
    /// What stands for an entry in a search, so that no API key is stored or sent to Postgres.
    pub fn digest(key: &[u8], value: &[u8]) -> i64 {
        let mut hasher = blake3::Hasher::new();
        let digest = hasher.update(key).update(b"=").update(value).finalize();
        let (words, _) = digest.as_bytes().as_chunks();
        i64::from_be_bytes(words[0])
    }

    pub fn bucket_name(bucket: BucketId) -> String {
        format!("{:032x}", bucket.0)
    }

    pub(super) fn add_repeats(&mut self, repeats: &Self) {
        self.count += repeats.count;
        self.first_at = self.first_at.min(repeats.first_at);
        self.last_at = self.last_at.max(repeats.last_at);
    }
}

impl Occurrence<'_> {
    pub fn descriptor(&self) -> &Descriptor {
        &self.call.descriptors[self.verdict.descriptor]
    }

    pub fn to_event(&self, kind: EventKind) -> Event {
        let Self { call, verdict, .. } = *self;
        let secrets = secrets(self.descriptor());
        let (entries, digests) = self.entries(&secrets);
        let caller = self.caller(&secrets);
        let texts = entries.iter().chain(&caller);
        let bytes: usize = texts
            .map(|text| size_of::<String>() + text.capacity())
            .sum();
        let digested = self.descriptor().entries.iter().chain(secrets);
        let digested: usize = digested.map(|e| e.key.len() + e.value.len()).sum();
        let (now, balance) = (now(), verdict.balance());
        Event {
            id: format!("{:032x}", fastrand::u128(..)),
            kind,
            first_at: now,
            last_at: now,
            count: 1,
            domain: printable(&call.domain, MAX_TEXT_BYTES),
            rule: printable(&verdict.rule.id.name, MAX_TEXT_BYTES),
            bucket: verdict.bucket.map(Event::bucket_name),
            caller,
            entries,
            used: balance.map(|balance| match kind {
                // A replica's own lease is not in use.
                EventKind::NearLimit => balance.limit.saturating_sub(balance.remaining),
                _ => balance.used,
            }),
            capacity: balance.map(|balance| balance.limit),
            until: match verdict.wait() {
                _ if kind == EventKind::NearLimit => balance.and_then(|balance| balance.resets_at),
                Wait::For(wait) => now.checked_add(Duration::from_micros(wait)).ok(),
                Wait::None | Wait::Forever => None,
            },
            degraded: self.degraded,
            replica: self.replica.to_owned(),
            digests,
            weight: 1 + (bytes + digested / 16) / 1024,
        }
    }

    /// An entry is found both as it was sent and as it is shown.
    fn entries(&self, secrets: &[&Entry]) -> (Vec<String>, Vec<i64>) {
        let entries = &self.descriptor().entries;
        let replaced = secrets.iter().filter(|secret| !entries.contains(secret));
        let (mut texts, mut digests) = (Vec::new(), Vec::new());
        for entry in entries.iter().chain(replaced.copied()) {
            let [key, value] = shown(&entry.key, &entry.value, is_among(secrets, entry));
            digests.push(Event::digest(&entry.key, &entry.value));
            if key.as_bytes() != entry.key || value.as_bytes() != entry.value {
                digests.push(Event::digest(key.as_bytes(), value.as_bytes()));
            }
            texts.push([key, value].join("="));
        }
        (texts, digests)
    }

    fn caller(&self, secrets: &[&Entry]) -> Vec<String> {
        let entries = self.verdict.counted_entries(self.call);
        let values = self.verdict.rule.per_values(entries);
        values
            .map(|per| {
                shown(
                    per.label,
                    &per.value,
                    is_among(secrets, &entries[per.position]),
                )
            })
            .map(|parts| parts.join("="))
            .collect()
    }
}

/// To the millisecond, so that every sink shows the same time.
pub(super) fn now() -> Timestamp {
    Timestamp::from_millisecond(Timestamp::now().as_millisecond()).unwrap_or_default()
}

/// Any value that has a caller's row may be an API key, unless it is an address. So may one
/// that a row adds in its place.
fn secrets(descriptor: &Descriptor) -> Vec<&Entry> {
    let found = descriptor.additions().flat_map(|(source, added)| {
        let keys = added
            .iter()
            .filter(|entry| entry.key == source.key || entry.key == b"key");
        keys.chain([source])
    });
    found
        .filter(|entry| addresses(&entry.value).is_none())
        .collect()
}

fn is_among(secrets: &[&Entry], entry: &Entry) -> bool {
    secrets.iter().any(|secret| secret.value == entry.value)
}

fn shown(key: &[u8], value: &[u8], is_secret: bool) -> [String; 2] {
    [key, if is_secret { HIDDEN.as_bytes() } else { value }]
        .map(|text| printable(text, MAX_TEXT_BYTES))
}
