//! The token bucket. It holds `capacity` tokens, and those in use come back continuously.

use super::arithmetic::{Arithmetic, LONGEST_STEP_WAITED};
use super::{Limit, Micros, Usage};

pub(super) struct TokenBucket;

impl Arithmetic for TokenBucket {
    fn advance(&self, limit: &Limit, usage: Usage, now: Micros) -> Usage {
        let (refill, unused_at) = (limit.refill, |at| Usage {
            at,
            ..Usage::default()
        });
        if usage.used == 0 {
            return unused_at(now);
        }
        // The limit may have been edited. Usage above a lowered burst is forgotten, and so is a
        // carry that this rate could not have left.
        let used = if usage.owes {
            usage.used
        } else {
            usage.used.min(limit.ceiling())
        };
        let fits_this_rate = usage.carry < refill.tokens.min(refill.every);
        let carry = if fits_this_rate { usage.carry } else { 0 };

        // A clock that stepped back grants nothing.
        let at = if usage.at > now + LONGEST_STEP_WAITED {
            now
        } else {
            usage.at
        };
        let now = now.max(at);
        match refill.tokens_in(now - at, carry) {
            (returned, _) if returned >= used => unused_at(now),
            // Progress towards the next token is kept as time, which means the same at any rate.
            // At 10 a second, 250 ms return 2 tokens and leave `at` 50 ms in the past.
            (returned, progress) => Usage {
                at: now - progress / refill.tokens,
                used: used - returned,
                carry: progress % refill.tokens,
                ..usage
            },
        }
    }

    fn advance_leased(&self, limit: &Limit, usage: Usage, leased: u64, now: Micros) -> Usage {
        usage.apart_from(leased, |rest| self.advance(limit, rest, now))
    }

    fn lease_end(&self, _: &Limit, _: Usage, wanted: Micros) -> Micros {
        wanted
    }

    fn available_at(&self, limit: &Limit, usage: Usage, tokens: u64) -> Micros {
        let missing = usage.used + tokens - limit.capacity();
        limit.refill.returned_at(usage, missing)
    }

    fn full_at(&self, limit: &Limit, usage: Usage) -> Micros {
        limit.refill.returned_at(usage, usage.used)
    }

    fn refund(&self, usage: Usage, cost: u64) -> Usage {
        let used = usage.used.saturating_sub(cost);
        let carry = if used > 0 { usage.carry } else { 0 };
        Usage {
            used,
            carry,
            ..usage
        }
    }

    /// Tokens for which there is no room hold back the refill: at 100 a second, 3 too many delay
    /// the next token by 30 ms. The delay is that of one burst at most, and never so long that it
    /// would look like a step of the clock.
    fn record(&self, limit: &Limit, usage: Usage, cost: u64, now: Micros) -> Usage {
        let taken = usage.with_more(cost, limit.ceiling());
        let excess = (usage.used + cost - taken.used).min(limit.capacity());
        let at = (usage.at + limit.refill.time_for(excess)).min(now + LONGEST_STEP_WAITED);
        Usage { at, ..taken }
    }

    fn lapses_at(&self, limit: &Limit, usage: Usage) -> Micros {
        // `full_at` rounds up, which would give back too much.
        self.full_at(limit, usage).saturating_sub(1)
    }

    /// Only what has not come back on its own is returned. Of 4 tokens that were taken 3 seconds
    /// ago from a full bucket that refills at 1 a second, that is 1.
    fn give_back(
        &self,
        limit: &Limit,
        usage: Usage,
        cost: u64,
        now: Micros,
        lapses_at: Micros,
    ) -> Usage {
        match limit.refill.tokens_in(lapses_at - now, 0) {
            (owed, _) if owed >= cost => self.refund(usage, cost),
            // The token that was on its way is given whole, so the next one starts now.
            (owed, part) => Usage {
                at: now,
                used: usage.used.saturating_sub(owed + u64::from(part > 0)),
                carry: 0,
                ..usage
            },
        }
    }

    /// Once it has a usage of its own, it refills at its own rate.
    fn inherit(&self, own: Usage, inherited: Usage) -> Usage {
        if own.is_unused() { inherited } else { own }
    }
}
