//! A validated limit.

use super::period::DAY;
use super::refill::Refill;
use super::{Alignment, Micros, Period, Windows};

/// The largest rate, burst or cost of a rule. Twice this is still exact in Lua's numbers.
pub const MAX_TOKENS: u64 = 1_000_000_000_000;

pub(super) const LONGEST_REFILL: Micros = 3_653 * DAY;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Algorithm {
    #[default]
    TokenBucket,
    FixedWindow,
    SlidingWindow,
    /// `rate` holds at a time, each for `period` unless it is renewed or settled.
    Concurrency,
}

impl Algorithm {
    pub fn is_window(self) -> bool {
        matches!(self, Self::FixedWindow | Self::SlidingWindow)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Limit {
    algorithm: Algorithm,
    rate: u64,
    period: Period,
    capacity: u64,
    overdraft: bool,
    alignment: Alignment,
    pub(super) refill: Refill,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LimitError {
    #[error("`{0}` must be between 1 and 10^12")]
    OutOfRange(&'static str),
    #[error("`burst` applies only to the token_bucket algorithm; the others hold `rate`")]
    BurstOnWindow,
    #[error("at this rate `burst` would take more than ten years to refill")]
    SlowRefill,
}

impl Limit {
    pub fn new(
        algorithm: Algorithm,
        rate: u64,
        period: Period,
        burst: Option<u64>,
    ) -> Result<Self, LimitError> {
        let capacity = burst.unwrap_or(rate);
        for (field, tokens) in [("rate", rate), ("burst", capacity)] {
            if !(1..=MAX_TOKENS).contains(&tokens) {
                return Err(LimitError::OutOfRange(field));
            }
        }
        if algorithm != Algorithm::TokenBucket && capacity != rate {
            return Err(LimitError::BurstOnWindow);
        }
        let times = |a, b| u128::from(a) * u128::from(b);
        if times(capacity, period.micros()) > times(rate, LONGEST_REFILL) {
            return Err(LimitError::SlowRefill);
        }
        Ok(Self {
            algorithm,
            rate,
            period,
            capacity,
            overdraft: false,
            alignment: Alignment::default(),
            refill: Refill::new(rate, period.micros()),
        })
    }

    /// For a charge whose limit does not matter.
    pub fn one_a_second() -> Self {
        Self::new(Algorithm::TokenBucket, 1, Period::SECOND, None).expect("it is a valid limit")
    }

    pub fn with_overdraft(self, overdraft: bool) -> Self {
        Self { overdraft, ..self }
    }

    pub fn aligned(self, alignment: Alignment) -> Self {
        Self { alignment, ..self }
    }

    /// With room for `granted` more tokens, which refill no faster for that.
    pub fn with_grant(self, granted: u64) -> Self {
        let capacity = self.capacity + granted;
        Self { capacity, ..self }
    }

    pub fn windows(&self) -> Windows {
        Windows::new(self.period, self.alignment)
    }

    pub fn algorithm(&self) -> Algorithm {
        self.algorithm
    }

    pub fn rate(&self) -> u64 {
        self.rate
    }

    pub fn period(&self) -> Period {
        self.period
    }

    /// The burst of a token bucket, or the count of a window.
    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    pub fn overdraft(&self) -> bool {
        self.overdraft
    }

    /// The most that can be in use: the capacity, and as much again in debt.
    pub fn ceiling(&self) -> u64 {
        self.capacity * if self.overdraft { 2 } else { 1 }
    }

    /// The most that can be in use with debt that is owed in full: what takes ten years to repay.
    pub fn most_owed(&self) -> u64 {
        let (repaid, _) = self.refill.tokens_in(LONGEST_REFILL, 0);
        repaid.saturating_add(self.capacity).min(4 * MAX_TOKENS)
    }

    /// The rate in lowest terms: this many tokens in this many microseconds.
    pub fn lowest_terms(&self) -> (u64, Micros) {
        (self.refill.tokens, self.refill.every)
    }

    /// Whether all that this limit admits would fit `other` too.
    pub fn is_within(&self, other: &Self) -> bool {
        let times = |a: u64, b: u64| u128::from(a) * u128::from(b);
        let (mine, theirs) = (self.period.micros(), other.period.micros());
        let slower = times(self.rate, theirs) <= times(other.rate, mine);
        match (self.algorithm, other.algorithm) {
            (Algorithm::Concurrency, Algorithm::Concurrency) => {
                self.rate <= other.rate && mine >= theirs
            }
            (Algorithm::Concurrency, _) | (_, Algorithm::Concurrency) => false,
            (Algorithm::TokenBucket, Algorithm::TokenBucket) => {
                slower && self.capacity <= other.capacity
            }
            (Algorithm::TokenBucket, _) => {
                times(self.capacity, mine) + times(self.rate, theirs) <= times(other.rate, mine)
            }
            // The end of one window and the start of the next make a burst of two.
            (_, Algorithm::TokenBucket) => slower && 2 * self.rate <= other.capacity,
            (a, b) if a == b && self.windows() == other.windows() => self.rate <= other.rate,
            _ => times(self.rate, theirs.div_ceil(mine) + 1) <= other.rate.into(),
        }
    }
}
