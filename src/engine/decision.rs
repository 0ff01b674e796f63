//! The limiter's answer: a verdict for each rule that applied, and what they add up to.

use std::cmp::Reverse;

use jiff::Timestamp;

use crate::engine::bucket::{BucketId, HoldEvent, Micros, Outcome, Role, Wait};
use crate::engine::call::Call;
use crate::engine::rules::{Effect, Entry, Rule};

#[derive(Debug)]
pub struct Decision<'a> {
    pub allowed: bool,
    /// Redis failed, and the failure policy decided.
    pub degraded: bool,
    /// A lease or a remembered denial decided, which saved the round trip to Redis.
    pub local: bool,
    /// The hold that was made for a call which needed one and had none.
    pub new_hold: Option<String>,
    /// In the order of the descriptors. One that no rule matched has none.
    pub verdicts: Vec<Verdict<'a>>,
}

/// What one rule made of one descriptor.
#[derive(Debug)]
pub struct Verdict<'a> {
    /// The descriptor's place in the call.
    pub descriptor: usize,
    pub rule: &'a Rule,
    /// The rule's effect, or the limit that the caller brought. A grant raises its capacity.
    pub effect: Effect,
    /// The rule's role, unless this call waives its quota.
    pub role: Role,
    pub bucket: Option<BucketId>,
    pub cost: u64,
    pub decided_by: DecidedBy,
    /// The cost is given back, not taken.
    pub refund: bool,
    /// It ends a hold, and so decides nothing.
    pub settles: bool,
    /// Another verdict of this call shares its charge, and only that one is counted in the stats.
    pub repeated: bool,
    /// An entry that should have aligned its window was missing or unreadable.
    pub is_unaligned: bool,
    /// The place of its charge in the plan.
    pub(super) charge: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DecidedBy {
    /// A bucket decided.
    Bucket(Outcome),
    Exemption,
    Block,
    /// A backend's call had no key, so no limit was tried. The effect tells whether it may pass.
    EmptyKey,
    /// The bucket was not read: Redis gave no answer, or the call was already denied.
    Nothing,
    /// Redis gave no answer, and the failure policy is `deny`.
    DenyPolicy,
}

/// How much of a limit one caller has used.
#[derive(Clone, Copy, Debug, Default)]
pub struct Balance {
    pub limit: u64,
    /// It is above the limit after a debt, or a move to a smaller plan.
    pub used: u64,
    pub remaining: u64,
    /// When nothing will be in use. A block has no such time.
    pub resets_at: Option<Timestamp>,
}

impl Verdict<'_> {
    /// `None` if the rule sets no limit, or its bucket was not read.
    pub fn balance(&self) -> Option<Balance> {
        match (&self.effect, &self.decided_by) {
            (Effect::Limit(limit), DecidedBy::Bucket(outcome)) => Some(Balance {
                limit: limit.capacity(),
                used: limit.in_use(outcome.usage, outcome.now),
                remaining: outcome.remaining,
                resets_at: Timestamp::from_microsecond((outcome.now + outcome.reset_after) as i64)
                    .ok(),
            }),
            (_, DecidedBy::Block) => Some(Balance::default()),
            _ => None,
        }
    }

    /// How long this rule would have the call wait.
    pub fn wait(&self) -> Wait {
        match self.decided_by {
            DecidedBy::Bucket(outcome) => outcome.wait,
            DecidedBy::Exemption | DecidedBy::Nothing => Wait::None,
            DecidedBy::EmptyKey if self.effect == Effect::Unlimited => Wait::None,
            DecidedBy::Block | DecidedBy::EmptyKey | DecidedBy::DenyPolicy => Wait::Forever,
        }
    }

    pub fn passes(&self) -> bool {
        self.wait() == Wait::None
    }

    /// Whether a rule in shadow mode would have denied the call.
    pub fn is_shadow_denial(&self) -> bool {
        self.rule.is_shadow() && !self.passes()
    }

    /// The entries among which its rule finds the values that it counts by.
    pub fn counted_entries<'c>(&self, call: &'c Call) -> &'c [Entry] {
        match call.route_and_key_entries() {
            Some(route_and_key) if self.rule.is_default_limit() => route_and_key,
            _ => self.rule.entries_of(&call.descriptors[self.descriptor]),
        }
    }

    /// How many tokens are in use beyond `ratio` of the bucket.
    pub fn tokens_past(&self, ratio: f64) -> u64 {
        let (Effect::Limit(limit), Some(outcome)) = (&self.effect, self.outcome()) else {
            return 0;
        };
        let threshold = (limit.capacity() as f64 * ratio) as u64;
        let used = limit.capacity().saturating_sub(outcome.remaining);
        used.saturating_sub(threshold)
    }

    pub fn outcome(&self) -> Option<&Outcome> {
        match &self.decided_by {
            DecidedBy::Bucket(outcome) => Some(outcome),
            _ => None,
        }
    }

    /// Orders verdicts from the tightest to the loosest. Denials come first, the longest wait
    /// before the others, and then the verdicts with the least remaining.
    fn slack(&self) -> (Reverse<Wait>, i128) {
        let remaining = match self.decided_by {
            DecidedBy::Block | DecidedBy::EmptyKey => -1,
            DecidedBy::Bucket(outcome) => outcome.remaining.into(),
            DecidedBy::Nothing | DecidedBy::DenyPolicy => i128::MAX - 1,
            DecidedBy::Exemption => i128::MAX,
        };
        (Reverse(self.wait()), remaining)
    }
}

impl<'a> Decision<'a> {
    /// The verdict that the answer describes.
    pub fn tightest(&self) -> Option<&Verdict<'a>> {
        tightest(&self.verdicts)
    }

    /// How long an allowed call must wait before it goes ahead.
    pub fn delay(&self) -> Micros {
        let enforced = self
            .verdicts
            .iter()
            .filter(|v| self.allowed && v.role != Role::Shadow);
        let delays = enforced.filter_map(|verdict| Some(verdict.outcome()?.delay));
        delays.max().unwrap_or(0).into()
    }

    /// What the call did to its hold.
    pub fn hold_event(&self) -> Option<HoldEvent> {
        let counts = |verdict: &&Verdict| self.allowed || verdict.settles;
        self.verdicts
            .iter()
            .filter(counts)
            .filter_map(|verdict| verdict.outcome()?.hold)
            .max()
    }

    /// The verdict that one descriptor's status describes.
    pub fn tightest_of(&self, descriptor: usize) -> Option<&Verdict<'a>> {
        shown(self.verdicts_of(descriptor))
    }

    /// The same for each descriptor that has one, in order.
    pub fn shown_for_each_descriptor(&self) -> impl Iterator<Item = &Verdict<'a>> {
        let by_descriptor = self.verdicts.chunk_by(|a, b| a.descriptor == b.descriptor);
        by_descriptor.filter_map(shown)
    }

    /// The part of an allowed cost that fell past `ratio` of the bucket. At a ratio of 0.8, a cost
    /// of 5 that takes a bucket of 100 from 78 to 83 counts 3.
    pub fn cost_near_limit(&self, verdict: &Verdict, ratio: f64) -> u64 {
        match self.allowed && !verdict.refund && !verdict.settles {
            true => verdict.tokens_past(ratio).min(verdict.cost),
            false => 0,
        }
    }

    pub fn verdicts_of(&self, descriptor: usize) -> &[Verdict<'a>] {
        let from = self.verdicts.partition_point(|v| v.descriptor < descriptor);
        let rest = &self.verdicts[from..];
        &rest[..rest.partition_point(|v| v.descriptor == descriptor)]
    }
}

fn shown<'v, 'a>(verdicts: &'v [Verdict<'a>]) -> Option<&'v Verdict<'a>> {
    tightest(verdicts).or_else(|| {
        verdicts
            .iter()
            .find(|v| v.rule.reporting().shows_in_shadow_mode)
    })
}

/// A shadow rule changes no answer and no header, so it is left out.
fn tightest<'v, 'a>(verdicts: &'v [Verdict<'a>]) -> Option<&'v Verdict<'a>> {
    let enforced = verdicts.iter().filter(|v| v.rule.role != Role::Shadow);
    enforced.min_by_key(|verdict| verdict.slack())
}
