//! The sliding window: a fixed window, plus the share of the previous one's count that still
//! overlaps. A quarter into a minute, 80 calls in the previous minute count as 60.

use super::arithmetic::Arithmetic;
use super::fixed_window::{FixedWindow, debt_at, repaid_at};
use super::{Limit, Micros, Usage};

pub(super) struct SlidingWindow;

impl Arithmetic for SlidingWindow {
    fn advance(&self, limit: &Limit, usage: Usage, now: Micros) -> Usage {
        let advanced = FixedWindow.advance(limit, usage, now);
        let carry = match advanced.at > usage.at {
            true if usage.owes => without_debt(limit, debt_at(limit, usage, advanced.at, 1)),
            true if limit.windows().begun_at(usage.at).end >= advanced.at => usage.used,
            _ => advanced.carry,
        };
        Usage { carry, ..advanced }
    }

    /// The previous window's share is rounded up.
    fn in_use(&self, limit: &Limit, usage: Usage, now: Micros) -> u64 {
        let window = limit.windows().begun_at(usage.at);
        let (overlap, length) = (
            window.end - now.max(window.start),
            window.end - window.start,
        );
        let previous = u128::from(without_debt(limit, usage.carry)) * u128::from(overlap);
        usage.used + previous.div_ceil(length.into()) as u64
    }

    fn available_at(&self, limit: &Limit, mut usage: Usage, tokens: u64) -> Micros {
        if usage.owes && usage.used > limit.capacity() {
            let last_window = repaid_at(limit, usage, usage.used - limit.capacity());
            usage = self.advance(limit, usage, last_window);
        }
        let this = limit.windows().begun_at(usage.at);
        // If this window's own count leaves no room, the wait goes on into the next.
        let (window, earliest, previous, room) =
            match limit.capacity().checked_sub(usage.used + tokens) {
                Some(room) => (this, 0, usage.carry, room),
                None => (
                    limit.windows().at(this.end),
                    this.end,
                    usage.used,
                    limit.capacity() - tokens,
                ),
            };
        let length = u128::from(window.end - window.start);
        let overlap = u128::from(room) * length / u128::from(without_debt(limit, previous));
        (window.end - overlap as Micros).max(earliest)
    }

    fn full_at(&self, limit: &Limit, usage: Usage) -> Micros {
        let end = FixedWindow.full_at(limit, usage);
        match usage.used {
            0 => end,
            _ => limit.windows().at(end).end,
        }
    }

    /// What this window's count cannot cover comes off the previous one's.
    fn refund(&self, usage: Usage, cost: u64) -> Usage {
        Usage {
            used: usage.used.saturating_sub(cost),
            carry: usage.carry.saturating_sub(cost.saturating_sub(usage.used)),
            ..usage
        }
    }

    fn lapses_at(&self, limit: &Limit, usage: Usage) -> Micros {
        FixedWindow.lapses_at(limit, usage)
    }

    fn inherit(&self, own: Usage, inherited: Usage) -> Usage {
        FixedWindow.inherit(own, inherited)
    }
}

/// How much of a finished window's count weighs on the next. Debt ends with its window: under a
/// limit of 100, a count of 150 weighs as 100. The whole count stays stored, because a larger plan
/// may share the bucket.
fn without_debt(limit: &Limit, count: u64) -> u64 {
    count.min(limit.rate())
}
