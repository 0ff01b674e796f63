//! What one worker has decided since its counts were last collected.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::counts::{RuleCounts, entry};
use super::observer::Observer;
use super::samples::Samples;
use crate::engine::bucket::Role;
use crate::engine::rules::{RuleId, RuleSet};
use crate::engine::{Call, Decision};

#[derive(Default)]
#[repr(align(128))]
pub(super) struct WorkerStats {
    pub near_limit_ratio: f64,
    pub calls: CallCounts,
    pub durations: Vec<Duration>,
    pub rules: HashMap<Arc<RuleId>, RuleCounts>,
    /// `None` if nobody could look at them.
    pub samples: Option<Samples>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct CallCounts {
    pub allowed: u64,
    pub denied: u64,
    /// Answered UNAVAILABLE by the failure policy `error`.
    pub failed: u64,
    /// Refused before they were planned, for example as malformed.
    pub refused: u64,
    pub degraded: u64,
    pub from_lease: u64,
    /// Calls that only settled a hold.
    pub settled: u64,
    /// By `HoldEvent`.
    pub holds: [u64; 4],
    pub expired_slots: u64,
    pub from_remembered_denial: u64,
    pub unmatched_descriptors: u64,
}

impl Observer for Mutex<WorkerStats> {
    fn decided(&self, _: &RuleSet, call: &Call, decision: Option<&Decision>, took: Duration) {
        self.lock().record(call, decision, took);
    }

    fn refused(&self) {
        self.lock().calls.refused += 1;
    }
}

impl WorkerStats {
    pub fn new(near_limit_ratio: f64, with_samples: bool) -> Self {
        Self {
            near_limit_ratio,
            samples: with_samples.then(Samples::default),
            ..Self::default()
        }
    }

    fn record(&mut self, call: &Call, decision: Option<&Decision>, took: Duration) {
        self.durations.push(took);
        let calls = &mut self.calls;
        let Some(decision) = decision else {
            calls.failed += 1;
            calls.degraded += 1;
            return;
        };
        if let Some(event) = decision.hold_event() {
            calls.holds[event as usize] += 1;
        }
        let only_settles = call.descriptors.iter().all(|descriptor| descriptor.settles);
        calls.settled += u64::from(only_settles);
        calls.allowed += u64::from(decision.allowed && !only_settles);
        calls.denied += u64::from(!decision.allowed);
        calls.degraded += u64::from(decision.degraded);
        calls.from_lease += u64::from(decision.local && decision.allowed);
        calls.from_remembered_denial += u64::from(decision.local && !decision.allowed);
        self.record_unmatched(call, decision);

        for verdict in decision.verdicts.iter().filter(|verdict| !verdict.repeated) {
            self.calls.expired_slots += verdict
                .outcome()
                .map_or(0, |outcome| outcome.expired_slots.into());
            if verdict.settles {
                continue;
            }
            let near = decision.cost_near_limit(verdict, self.near_limit_ratio);
            let counts = entry(&mut self.rules, &verdict.rule.id);
            counts.unaligned += u64::from(verdict.is_unaligned);
            match (verdict.passes(), verdict.rule.role) {
                (false, Role::Shadow) => counts.shadow_denied += 1,
                (false, _) => counts.denied += 1,
                (true, _) => {
                    counts.allowed += u64::from(decision.allowed);
                    counts.near_limit += u64::from(near > 0);
                }
            }
            if let Some(samples) = &mut self.samples {
                samples.caller(call, verdict, counts);
            }
        }
    }

    fn record_unmatched(&mut self, call: &Call, decision: &Decision) {
        for at in (0..call.descriptors.len()).filter(|&at| !call.descriptors[at].settles) {
            let unmatched = match decision.verdicts_of(at) {
                [] => true,
                [only] => only.rule.is_default_limit(),
                _ => false,
            };
            self.calls.unmatched_descriptors += u64::from(decision.verdicts_of(at).is_empty());
            if unmatched && let Some(samples) = &mut self.samples {
                samples.unmatched(call, at);
            }
        }
    }
}
