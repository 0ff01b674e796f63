//! The arithmetic that each algorithm implements. `algorithms.lua` repeats the parts that change or
//! expire a bucket.

use super::period::SECOND;
use super::{Limit, Micros, Usage};

/// A clock that steps back by up to this much is waited for. After a longer step, waiting would
/// deny callers who are within their limit, so their buckets are moved to the new time.
pub(super) const LONGEST_STEP_WAITED: Micros = 60 * SECOND;

/// Every method but `advance` expects a usage that has been advanced to the present.
pub(super) trait Arithmetic {
    /// The usage as of `now`.
    fn advance(&self, limit: &Limit, usage: Usage, now: Micros) -> Usage;

    /// The same while `leased` of the tokens in use cannot come back. A window's leases end with it.
    fn advance_leased(&self, limit: &Limit, usage: Usage, leased: u64, now: Micros) -> Usage {
        let usage = self.advance(limit, usage, now);
        let used = usage.used.max(leased);
        Usage { used, ..usage }
    }

    /// The end of a lease that is wanted until `wanted`.
    fn lease_end(&self, limit: &Limit, usage: Usage, wanted: Micros) -> Micros {
        wanted.min(self.lapses_at(limit, usage))
    }

    /// The tokens in use, with any debt.
    fn in_use(&self, _: &Limit, usage: Usage, _now: Micros) -> u64 {
        usage.used
    }

    /// When `tokens` will be there, given that they fit the capacity but are not there now.
    fn available_at(&self, limit: &Limit, usage: Usage, tokens: u64) -> Micros;

    /// When the bucket will be full again, so that a store can forget it.
    fn full_at(&self, limit: &Limit, usage: Usage) -> Micros;

    fn refund(&self, usage: Usage, cost: u64) -> Usage;

    /// Adds tokens that were spent elsewhere.
    fn record(&self, limit: &Limit, usage: Usage, cost: u64, _now: Micros) -> Usage {
        usage.with_more(cost, limit.ceiling())
    }

    /// The time after which the charge that left `usage` behind can no longer be given back,
    /// because its tokens have returned on their own.
    fn lapses_at(&self, limit: &Limit, usage: Usage) -> Micros;

    /// Undoes a charge that has not lapsed yet.
    fn give_back(
        &self,
        _: &Limit,
        usage: Usage,
        cost: u64,
        _now: Micros,
        _lapses_at: Micros,
    ) -> Usage {
        self.refund(usage, cost)
    }

    /// A shadow override's usage, given that of the bucket which it would use if it were enforced.
    fn inherit(&self, own: Usage, inherited: Usage) -> Usage;
}
