//! Hands a limit's arithmetic to its algorithm.

use super::arithmetic::Arithmetic;
use super::concurrency::Concurrency;
use super::fixed_window::FixedWindow;
use super::sliding_window::SlidingWindow;
use super::token_bucket::TokenBucket;
use super::{Algorithm, Limit, Micros, Usage};

impl Limit {
    pub(super) fn arithmetic(&self) -> &'static dyn Arithmetic {
        match self.algorithm() {
            Algorithm::TokenBucket => &TokenBucket,
            Algorithm::FixedWindow => &FixedWindow,
            Algorithm::SlidingWindow => &SlidingWindow,
            Algorithm::Concurrency => &Concurrency,
        }
    }

    /// The usage as of `now`. The methods below expect that this has been done.
    pub fn advance(&self, usage: Usage, now: Micros) -> Usage {
        self.arithmetic().advance(self, usage, now)
    }

    /// The tokens in use, with any debt.
    pub fn in_use(&self, usage: Usage, now: Micros) -> u64 {
        self.arithmetic().in_use(self, usage, now)
    }

    pub(super) fn remaining(&self, usage: Usage, now: Micros) -> u64 {
        self.capacity().saturating_sub(self.in_use(usage, now))
    }

    /// When the bucket will be full again, so that a store can forget it.
    pub fn full_at(&self, usage: Usage) -> Micros {
        self.arithmetic().full_at(self, usage)
    }

    pub fn take(&self, usage: Usage, cost: u64) -> Usage {
        usage.with_more(cost, self.ceiling())
    }

    /// Like [`Self::take`], but all that does not fit becomes debt.
    pub(super) fn take_on_credit(&self, usage: Usage, cost: u64) -> Usage {
        let usage = usage.with_more(cost, self.most_owed());
        let owes = usage.used > self.capacity();
        Usage { owes, ..usage }
    }
}
