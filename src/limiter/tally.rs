//! What one worker has decided since the ledger last collected it.
//!
//! Counting here rather than in shared counters keeps workers off each other's cache lines.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::{Call, Decision, Verdict};
use crate::bucket::Role;
use crate::rules::{Effect, RuleId};

#[derive(Default)]
#[repr(align(128))]
pub(super) struct Tally {
    pub calls: CallCounts,
    pub rules: HashMap<Arc<RuleId>, RuleCounts>,
    pub durations: Vec<Duration>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct CallCounts {
    pub allowed: u64,
    pub denied: u64,
    /// Answered UNAVAILABLE by the failure policy `error`.
    pub failed: u64,
    pub degraded: u64,
    pub unmatched_descriptors: u64,
}

/// A rule that had room in a call that another rule denied counts nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct RuleCounts {
    pub allowed: u64,
    pub denied: u64,
    pub shadow_denied: u64,
    /// Allowed, and left a fifth of the bucket or less.
    pub near_limit: u64,
}

impl Tally {
    pub fn record(&mut self, call: &Call, decision: Option<&Decision>, took: Duration) {
        self.durations.push(took);
        let calls = &mut self.calls;
        let Some(decision) = decision else {
            calls.failed += 1;
            calls.degraded += 1;
            return;
        };
        calls.allowed += u64::from(decision.allowed);
        calls.denied += u64::from(!decision.allowed);
        calls.degraded += u64::from(decision.degraded);
        let matched = decision
            .verdicts
            .chunk_by(|a, b| a.descriptor == b.descriptor);
        calls.unmatched_descriptors += (call.descriptors.len() - matched.count()) as u64;

        for verdict in decision.verdicts.iter().filter(|verdict| !verdict.repeated) {
            let id = &verdict.rule.id;
            let counts = match self.rules.get_mut(id) {
                Some(counts) => counts,
                None => self.rules.entry(id.clone()).or_default(),
            };
            match (verdict.passes(), verdict.rule.role) {
                (false, Role::Shadow) => counts.shadow_denied += 1,
                (false, _) => counts.denied += 1,
                (true, _) if decision.allowed => {
                    counts.allowed += 1;
                    counts.near_limit += u64::from(is_near_limit(verdict));
                }
                (true, _) => {}
            }
        }
    }
}

fn is_near_limit(verdict: &Verdict) -> bool {
    match (&verdict.effect, verdict.outcome()) {
        (Effect::Limit(limit), Some(outcome)) => outcome.remaining * 5 <= limit.capacity(),
        _ => false,
    }
}
