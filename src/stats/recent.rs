//! The last few minutes of a replica's traffic, or of several replicas' added up.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use jiff::Timestamp;

use super::counts::entry;
use super::top::{Caller, Top};
use super::unmatched::{Shape, Shapes};
use super::worker::WorkerStats;
use crate::engine::rules::RuleId;
use crate::stats::RuleCounts;

/// A clone shares the minutes, so it is a quick way to read them without holding up the collector.
#[derive(Clone, Default)]
pub struct Recent {
    pub(super) seconds: VecDeque<Second>,
    pub(super) minutes: VecDeque<Arc<Minute>>,
    pub(super) unmatched: Shapes,
}

/// The calls of one second.
#[derive(Clone, Copy, Default)]
pub struct Second {
    /// Seconds since the Unix epoch.
    pub at: i64,
    pub allowed: u64,
    pub denied: u64,
    /// Decided without Redis, whatever the answer.
    pub degraded: u64,
}

#[derive(Clone, Default)]
pub(super) struct Minute {
    number: i64,
    pub rules: HashMap<Arc<RuleId>, RuleCounts>,
    pub top: Top,
}

impl Recent {
    /// How many minutes are kept, including the one in progress.
    pub const MINUTES: i64 = 5;

    /// Adds a worker's counts, and moves its samples here.
    pub(super) fn add(&mut self, worker_stats: &mut WorkerStats, now: Timestamp) {
        let at = now.as_second();
        let second = current(&mut self.seconds, |s| s.at, at, 60 * Self::MINUTES);
        second.at = at;
        second.allowed += worker_stats.calls.allowed;
        second.denied += worker_stats.calls.denied;
        second.degraded += worker_stats.calls.degraded;

        let minute = current(&mut self.minutes, |m| m.number, at / 60, Self::MINUTES);
        let minute = Arc::make_mut(minute);
        minute.number = at / 60;
        for (id, counts) in &worker_stats.rules {
            *entry(&mut minute.rules, id) += *counts;
        }
        if let Some(samples) = &mut worker_stats.samples {
            samples
                .callers
                .drain(..)
                .for_each(|seen| minute.top.add(seen));
            samples
                .unmatched
                .drain(..)
                .for_each(|seen| self.unmatched.add(seen, now));
            samples.restart();
        }
    }

    /// Adds other replicas' traffic, which they gave in or after the second `asked_at`. Later
    /// seconds are left out, since they lack those replicas' calls.
    pub fn merge(&mut self, others: &Self, asked_at: i64) {
        for second in &others.seconds {
            self.add_second(*second);
        }
        let kept = asked_at - 60 * Self::MINUTES + 1..=asked_at;
        self.seconds.retain(|second| kept.contains(&second.at));
        self.minutes.extend(others.minutes.iter().cloned());
        for seen in others.unmatched.commonest() {
            self.unmatched.add_reported(seen.clone());
        }
    }

    pub(super) fn add_second(&mut self, more: Second) {
        match self.seconds.binary_search_by_key(&more.at, |s| s.at) {
            Ok(place) => {
                let second = &mut self.seconds[place];
                second.allowed = second.allowed.saturating_add(more.allowed);
                second.denied = second.denied.saturating_add(more.denied);
                second.degraded = second.degraded.saturating_add(more.degraded);
            }
            Err(place) => self.seconds.insert(place, more),
        }
    }

    /// Oldest first. The last is not over yet.
    pub fn seconds(&self) -> Vec<Second> {
        self.seconds.iter().copied().collect()
    }

    pub fn traffic_of(&self, id: &RuleId) -> RuleCounts {
        let mut sum = RuleCounts::default();
        let counts = self
            .minutes
            .iter()
            .filter_map(|minute| minute.rules.get(id));
        counts.for_each(|counts| sum += *counts);
        sum
    }

    /// In no order.
    pub fn callers(&self) -> Vec<Caller> {
        Top::sum(self.minutes.iter().map(|minute| &minute.top))
    }

    /// The commonest first.
    pub fn unmatched(&self) -> Vec<Shape> {
        self.unmatched.list()
    }
}

/// The slot for `now`, once those older than `keep` have gone.
fn current<T: Default>(
    slots: &mut VecDeque<T>,
    time: fn(&T) -> i64,
    now: i64,
    keep: i64,
) -> &mut T {
    slots.retain(|slot| (now - keep + 1..=now).contains(&time(slot)));
    if slots.back().is_none_or(|last| time(last) != now) {
        slots.push_back(T::default());
    }
    slots.back_mut().expect("there is a slot for now")
}
