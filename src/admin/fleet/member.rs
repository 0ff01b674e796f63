//! One replica as the others see it, and the forms of the requests between them.

use std::sync::{Arc, Weak};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::keys::Keys;
use crate::engine::bucket::BucketId;
use crate::engine::rules::{Rule, RuleSet};
use crate::limiter::Shared;
use crate::stats::{Search, Stats, printable};
use crate::store::Leases;
use crate::store::redis::{RedisSettings, Roster};

const MAX_TEXT_BYTES: usize = 160;
/// What all the reports to one question come to, so that Redis's work does not grow with the fleet.
const ALL_REPORTS_BYTES: usize = 768 * 1024;
const MIN_REPORT_BYTES: usize = 4 * 1024;
/// Room for a report's wrapped keys.
const SEAL_BYTES: usize = 1024;
const SEARCH_SUBJECT: &[u8] = b"search";

#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Member {
    pub name: String,
    pub version: String,
    /// A digest of the rules that it serves. Null until they have loaded.
    pub revision: Option<String>,
    /// It has no rules yet, or Redis has failed one of its calls in the last seconds.
    pub failing: bool,
}

/// A replica's entry in the roster. It is not encrypted, and names no caller.
#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    pub member: Member,
    /// The stamps of the last reset and the last question that it has dealt with.
    pub seen: [u64; 2],
}

impl Entry {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut entry: Self = serde_json::from_slice(bytes).ok()?;
        let Member {
            name,
            version,
            revision,
            ..
        } = &mut entry.member;
        for text in [name, version].into_iter().chain(revision) {
            *text = printable(&*text, MAX_TEXT_BYTES);
        }
        Some(entry)
    }
}

/// This replica.
pub struct Local {
    pub name: String,
    pub shared: Arc<Shared>,
    pub stats: Arc<Stats>,
    pub redis: Option<Arc<RedisSettings>>,
    pub(super) keys: Keys,
    /// Tells it from all others, whose names may be the same.
    pub(super) id: u64,
    leases: Arc<Leases>,
    revision: Mutex<(Weak<RuleSet>, String)>,
}

impl Local {
    pub fn new(
        name: String,
        shared: Arc<Shared>,
        stats: Arc<Stats>,
        redis: Option<Arc<RedisSettings>>,
        leases: Arc<Leases>,
        keys: Keys,
    ) -> Result<Self, getrandom::Error> {
        Ok(Self {
            name,
            shared,
            stats,
            redis,
            keys,
            id: getrandom::u64()?,
            leases,
            revision: Mutex::default(),
        })
    }

    pub(super) fn member(&self) -> Member {
        let rules = self.shared.catalog.live().clone();
        let redis_fails = self.redis.as_ref().is_some_and(|r| !r.health.is_well());
        Member {
            name: self.name.clone(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            failing: rules.is_none() || redis_fails,
            revision: rules.map(|rules| self.revision_of(&rules)),
        }
    }

    /// Remembered denials need nothing here, since they last 20 ms.
    pub(super) fn forget(&self, bucket: BucketId) {
        self.shared.memory.forget(bucket);
        self.leases.forget(bucket);
    }

    /// The order of the rules plays no part, nor where they were written.
    fn revision_of(&self, rules: &Arc<RuleSet>) -> String {
        let (known, revision) = &mut *self.revision.lock();
        if known.as_ptr() != Arc::as_ptr(rules) {
            let sum = rules.all().map(digest).fold(0, u64::wrapping_add);
            (*known, *revision) = (Arc::downgrade(rules), format!("{:012x}", sum >> 16));
        }
        revision.clone()
    }
}

fn digest(rule: &Rule) -> u64 {
    let spec = rule.definition().map(|definition| &definition.spec);
    let meaning = (spec, rule.role as u8, rule.public_name());
    let hash = blake3::hash(&serde_json::to_vec(&meaning).unwrap_or_default());
    u64::from_be_bytes(hash.as_bytes().as_chunks().0[0])
}

/// The pause between a replica's heartbeats. Up to 100 replicas together send 50 a second at most.
pub(super) fn heartbeat_pause(replicas: usize) -> Duration {
    Duration::from_millis(20 * replicas.clamp(25, 100) as u64)
}

/// The size that each of so many replicas keeps its report to.
pub(super) fn report_bytes(replicas: usize) -> usize {
    let most = Roster::MAX_REPORT_BYTES - SEAL_BYTES;
    (ALL_REPORTS_BYTES / replicas.max(1)).clamp(MIN_REPORT_BYTES, most)
}

/// A request for reports: the number of replicas, and any search, encrypted.
pub(super) fn question_line(replicas: usize, search: &Search, keys: &Keys) -> String {
    let json = serde_json::to_vec(search)
        .ok()
        .filter(|_| *search != Search::default());
    let sealed = json.and_then(|json| keys.seal(SEARCH_SUBJECT, &json));
    format!(
        "{replicas} {}",
        BASE64_STANDARD.encode(sealed.unwrap_or_default())
    )
}

pub(super) fn parse_question(line: &str, keys: &Keys) -> Option<(usize, Option<Search>)> {
    let (replicas, sealed) = line.split_once(' ')?;
    let json = BASE64_STANDARD
        .decode(sealed)
        .ok()
        .and_then(|sealed| keys.open(SEARCH_SUBJECT, &sealed));
    let search = json.and_then(|json| serde_json::from_slice(&json).ok());
    Some((replicas.parse().ok()?, search))
}

/// A request to forget buckets. They are digests, as in their own keys, so it needs no secret.
pub(super) fn reset_line(buckets: &[BucketId]) -> String {
    Vec::from_iter(buckets.iter().map(|bucket| format!("{:x}", bucket.0))).join(" ")
}

pub(super) fn parse_reset(line: &str) -> impl Iterator<Item = BucketId> {
    let ids = line
        .split(' ')
        .filter_map(|hex| u128::from_str_radix(hex, 16).ok());
    ids.map(BucketId)
}
