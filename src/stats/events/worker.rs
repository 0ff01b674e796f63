//! The events that one worker has seen since they were last collected.

use std::hash::{BuildHasher, Hash, Hasher};
use std::time::Duration;

use foldhash::HashMap;
use foldhash::quality::RandomState;
use parking_lot::Mutex;

use super::event::{Event, EventKind, Occurrence, now};
use super::near_limit::{Candidate, Mark};
use super::table::{Group, Key, Table};
use crate::engine::bucket::{BucketId, Micros, Role};
use crate::engine::rules::{Effect, RuleSet};
use crate::engine::{Call, Decision, Verdict};
use crate::stats::observer::Observer;

/// Between two collections. It bounds the worker's time on events as well as its memory.
const CAPACITY: usize = 4096;
/// This fills a hash map of 65,536 places.
const MOST_QUIET: usize = 57_000;

#[repr(align(128))]
pub(super) struct Worker {
    near_limit_ratio: f64,
    replica: String,
    hasher: RandomState,
    pub seen: Mutex<Seen>,
}

pub(super) struct Seen {
    pub denials: Table<Event>,
    pub candidates: Table<Candidate>,
    pub dropped: u64,
    /// The buckets that have made a candidate, and until when they need make no other.
    quiet: HashMap<BucketId, Micros>,
}

impl Observer for Worker {
    fn decided(&self, _: &RuleSet, call: &Call, decision: Option<&Decision>, _: Duration) {
        let Some(decision) = decision else { return };
        for verdict in decision.verdicts.iter().filter(|verdict| !verdict.repeated) {
            let occurrence = Occurrence {
                call,
                verdict,
                degraded: decision.degraded,
                replica: &self.replica,
            };
            if let Some(kind) = denial(decision, verdict) {
                self.add_denial(kind, &occurrence);
            }
            if let past @ 1.. = verdict.tokens_past(self.near_limit_ratio)
                && is_charged(decision, verdict)
            {
                self.seen
                    .lock()
                    .add_candidate(&occurrence, past > verdict.cost);
            }
        }
    }

    fn refused(&self) {}
}

impl Worker {
    pub fn new(near_limit_ratio: f64, replica: String) -> Self {
        let seen = Seen {
            denials: Table::new(CAPACITY),
            candidates: Table::new(CAPACITY),
            dropped: 0,
            quiet: HashMap::default(),
        };
        Self {
            near_limit_ratio,
            replica,
            hasher: RandomState::default(),
            seen: seen.into(),
        }
    }

    fn add_denial(&self, kind: EventKind, occurrence: &Occurrence) {
        let Occurrence { call, verdict, .. } = *occurrence;
        let by_values = || {
            let mut hasher = self.hasher.build_hasher();
            call.domain.hash(&mut hasher);
            let values = verdict.rule.per_values(verdict.counted_entries(call));
            values.for_each(|per| (per.label, per.value).hash(&mut hasher));
            // All whom a deny-list blocks have the same `list`, so what was looked up tells them apart.
            let descriptor = &call.descriptors()[verdict.descriptor];
            descriptor
                .additions()
                .for_each(|(source, _)| source.hash(&mut hasher));
            hasher.finish().into()
        };
        let key = Key {
            group: Group {
                rule: verdict.rule.id.digest(),
                kind,
                is_doubtful: false,
            },
            subject: verdict.bucket.map_or_else(by_values, |bucket| bucket.0),
        };
        let seen = &mut *self.seen.lock();
        if let Some(event) = seen.denials.get_mut(&key) {
            event.count += 1;
            event.last_at = now();
        } else if seen.denials.has_room(key.group) {
            let event = occurrence.to_event(kind);
            let weight = event.weight;
            seen.denials.insert(key, event, weight);
        } else {
            seen.dropped += 1;
        }
    }
}

impl Seen {
    fn add_candidate(&mut self, occurrence: &Occurrence, was_past_before: bool) {
        let verdict = occurrence.verdict;
        let (Some(bucket), Effect::Limit(limit), Some(outcome)) =
            (verdict.bucket, &verdict.effect, verdict.outcome())
        else {
            return;
        };
        if self
            .quiet
            .get(&bucket)
            .is_some_and(|&until| outcome.now < until)
        {
            return;
        }
        let group = Group {
            rule: verdict.rule.id.digest(),
            kind: EventKind::NearLimit,
            is_doubtful: was_past_before,
        };
        if !self.candidates.has_room(group) {
            self.dropped += u64::from(!was_past_before);
            return;
        }
        // Forgetting costs only a further look at each bucket's mark.
        if self.quiet.len() >= MOST_QUIET {
            self.quiet.clear();
        }
        let mark = Mark::new(bucket, limit, outcome);
        self.quiet.insert(bucket, mark.quiet_until);
        let event = occurrence.to_event(EventKind::NearLimit);
        let (subject, weight) = (mark.id.0, event.weight);
        self.candidates
            .insert(Key { group, subject }, Candidate { event, mark }, weight);
    }
}

fn denial(decision: &Decision, verdict: &Verdict) -> Option<EventKind> {
    if verdict.is_shadow_denial() {
        return Some(EventKind::ShadowDenied);
    }
    // A spent quota denies nothing while another has room, or where it is waived.
    if decision.allowed || verdict.passes() || verdict.role == Role::Shadow {
        return None;
    }
    Some(match verdict.outcome() {
        Some(outcome) if outcome.locked_until > 0 => EventKind::LockedOut,
        _ => EventKind::Denied,
    })
}

/// Whether the call added to the bucket. A shadow rule's does not count, since no customer should
/// be warned of a limit that is only being tried.
fn is_charged(decision: &Decision, verdict: &Verdict) -> bool {
    let overdraws = matches!(&verdict.effect, Effect::Limit(limit) if limit.overdraft());
    let is_locked = verdict
        .outcome()
        .is_some_and(|outcome| outcome.locked_until > 0);
    (decision.allowed && verdict.passes() || verdict.settles || overdraws)
        && verdict.cost > 0
        && !(verdict.refund || is_locked || verdict.rule.is_shadow())
}
