//! The fixed window. It admits `capacity` tokens in each window, and then starts again from 0,
//! or from the debt that is left: 250 owed under a limit of 100 start the next window at 150.

use super::arithmetic::{Arithmetic, LONGEST_STEP_WAITED};
use super::{Limit, Micros, Usage};

pub(super) struct FixedWindow;

impl Arithmetic for FixedWindow {
    fn advance(&self, limit: &Limit, usage: Usage, now: Micros) -> Usage {
        if usage.at > now + LONGEST_STEP_WAITED {
            // Nothing says how much a sliding window's previous count still weighed, so all of it
            // moves along.
            let Usage { used, .. } = usage.with_more(usage.carry, limit.capacity());
            let at = limit.windows().at(now).start;
            return Usage {
                at,
                used,
                carry: 0,
                ..usage
            };
        }
        // After a shorter step back, the bucket stays in the later window.
        match limit.windows().at(now.max(usage.at)).start {
            at if at == usage.at => usage,
            _ if usage.at > 0 && now < limit.windows().begun_at(usage.at).end => usage,
            at if usage.owes => Usage {
                at,
                used: debt_at(limit, usage, at, 0),
                carry: 0,
                ..usage
            },
            at => Usage {
                at,
                ..Usage::default()
            },
        }
    }

    fn available_at(&self, limit: &Limit, usage: Usage, tokens: u64) -> Micros {
        let missing = (usage.used + tokens).saturating_sub(limit.capacity());
        repaid_at(limit, usage, missing)
    }

    fn full_at(&self, limit: &Limit, usage: Usage) -> Micros {
        repaid_at(limit, usage, usage.used)
    }

    fn refund(&self, usage: Usage, cost: u64) -> Usage {
        let used = usage.used.saturating_sub(cost);
        Usage {
            used,
            carry: 0,
            ..usage
        }
    }

    fn lapses_at(&self, limit: &Limit, usage: Usage) -> Micros {
        limit.windows().begun_at(usage.at).end
    }

    /// The inherited count also grows by the calls that other rules decide, so it is read each time.
    fn inherit(&self, own: Usage, inherited: Usage) -> Usage {
        Usage {
            used: own.used.max(inherited.used),
            carry: own.carry.max(inherited.carry),
            ..own
        }
    }
}

/// The debt that is left at the start of the window which is `back` before the one at `start`.
pub(super) fn debt_at(limit: &Limit, usage: Usage, start: Micros, back: u64) -> u64 {
    let windows = limit
        .windows()
        .count_in(start - usage.at)
        .saturating_sub(back);
    usage
        .used
        .saturating_sub(windows.saturating_mul(limit.capacity()))
}

/// The start of the first later window by which `tokens` of the count are gone.
pub(super) fn repaid_at(limit: &Limit, usage: Usage, tokens: u64) -> Micros {
    match usage.owes {
        true => limit
            .windows()
            .start_after(usage.at, tokens.div_ceil(limit.capacity()).max(1)),
        false => limit.windows().begun_at(usage.at).end,
    }
}
