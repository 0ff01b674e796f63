//! The answers of one run.

use std::time::{Duration, Instant};

#[derive(Clone, Copy, PartialEq)]
pub enum Answer {
    Allowed,
    Denied,
    /// An error, a reset, or no answer by the deadline.
    Failed,
}

#[derive(Default)]
pub struct Results {
    deadline: Option<Duration>,
    allowed: u64,
    /// Of the calls that were allowed or denied. Sorted once the run has finished.
    latencies: Vec<Duration>,
    /// When each failed call was due. Sorted likewise.
    failures: Vec<Instant>,
    /// The failed calls that were late before the generator came to them.
    skipped: u64,
    pub elapsed: Duration,
}

impl Results {
    pub(super) fn within(deadline: Option<Duration>) -> Self {
        Self {
            deadline,
            ..Self::default()
        }
    }

    pub(super) fn record(&mut self, answer: Answer, due: Instant, now: Instant) {
        if answer == Answer::Failed || self.deadline.is_some_and(|deadline| now > due + deadline) {
            return self.miss(due);
        }
        self.allowed += u64::from(answer == Answer::Allowed);
        self.latencies.push(now - due);
    }

    pub(super) fn miss(&mut self, due: Instant) {
        self.failures.push(due);
    }

    pub(super) fn skip(&mut self, due: Instant) {
        self.skipped += 1;
        self.miss(due);
    }

    pub(super) fn finish(mut self, elapsed: Duration) -> Self {
        self.latencies.sort_unstable();
        self.failures.sort_unstable();
        Self { elapsed, ..self }
    }

    pub fn count(&self, answer: Answer) -> u64 {
        match answer {
            Answer::Allowed => self.allowed,
            Answer::Denied => self.latencies.len() as u64 - self.allowed,
            Answer::Failed => self.failures.len() as u64,
        }
    }

    pub fn calls(&self) -> u64 {
        (self.latencies.len() + self.failures.len()) as u64
    }

    /// The calls that the generator kept up with.
    pub fn offered(&self) -> u64 {
        self.calls() - self.skipped
    }

    /// The latency that this share of the calls did not exceed, in microseconds. That of a failed call is infinite.
    pub fn quantile(&self, share: f64) -> f64 {
        let rank = (self.calls() as f64 * share).ceil() as usize;
        let latency = self.latencies.get(rank.saturating_sub(1));
        latency.map_or(f64::INFINITY, |latency| latency.as_secs_f64() * 1e6)
    }

    pub fn slower_than(&self, limit: Duration) -> usize {
        self.latencies.len() - self.latencies.partition_point(|&latency| latency <= limit)
    }

    /// The start of the first `span` after `from` in which no more than `tolerated` calls failed.
    pub fn first_calm(&self, from: Instant, span: Duration, tolerated: usize) -> Instant {
        let later = &self.failures[self.failures.partition_point(|&due| due < from)..];
        let mut start = from;
        for failures in later.windows(tolerated + 1) {
            if failures[tolerated] > start + span {
                break;
            }
            start = failures[0];
        }
        start
    }
}
