//! How fast this replica has lately been asked for one bucket's tokens.

use std::time::Duration;

use tokio::time::Instant;

use crate::engine::bucket::{Algorithm, Charge};

pub(super) struct Demand {
    /// The counts below cover the time from here. Once that is longer than `horizon`, they are
    /// scaled down to half of it, which keeps the rate and lets old calls fade.
    since: Instant,
    horizon: Duration,
    calls: f32,
    tokens: f64,
}

impl Demand {
    pub fn new(now: Instant) -> Self {
        Self {
            since: now,
            horizon: Duration::ZERO,
            calls: 0.0,
            tokens: 0.0,
        }
    }

    pub fn add(&mut self, charge: &Charge, now: Instant) {
        self.horizon = charge.lease.duration().unwrap_or_default();
        // A lease ends with its window, so calls that are further apart could not share one.
        if charge.limit.algorithm() != Algorithm::TokenBucket {
            let window = Duration::from_micros(charge.limit.period().micros());
            self.horizon = self.horizon.min(window);
        }
        let (span, half) = (now - self.since, self.horizon / 2);
        if span > self.horizon {
            let scale = half.div_duration_f64(span);
            (self.calls, self.tokens) = (self.calls * scale as f32, self.tokens * scale);
            self.since = now - half;
        }
        self.calls += 1.0;
        self.tokens += charge.cost as f64;
    }

    /// Whether a lease is likely to pay for more than one call.
    pub fn is_busy(&self) -> bool {
        self.calls >= 2.0
    }

    pub fn has_ceased(&self, now: Instant) -> bool {
        now - self.since > 2 * self.horizon
    }

    /// The tokens to lease. In a steady flow they last from one to two lease lengths. In a new one
    /// they are twice what has been asked for so far, so that a short burst leaves few idle.
    pub fn lease_size(&self) -> u64 {
        (2.0 * self.tokens) as u64
    }

    /// The tokens that will be asked for in the next `span`, at the recent rate.
    pub fn tokens_in(&self, span: Duration, now: Instant) -> u64 {
        (self.tokens * span.div_duration_f64(now - self.since)) as u64
    }

    /// How long `tokens` will last.
    pub fn time_for(&self, tokens: u64, now: Instant) -> Duration {
        let seconds = (now - self.since).as_secs_f64() * tokens as f64 / self.tokens;
        Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
    }
}
