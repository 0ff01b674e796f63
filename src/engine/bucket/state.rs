//! All that is stored of a bucket: its usage, its lockout, its grant, and the tokens that are leased.
//!
//! A replica leases tokens ahead of its calls. They are in use from the start, but do not begin to
//! refill until it reports them spent or its lease ends. Otherwise a bucket of 100 could lend 10,
//! refill, and then admit 100 in the same moment in which those 10 are spent. A concurrency slot is
//! a lease of one token, which is free again when the lease ends.

use super::limit::LONGEST_REFILL;
use super::period::SECOND;
use super::{Algorithm, Limit, Micros, Usage};

/// No replica's lease ends further ahead than this, unless the clock has stepped back.
const LATEST_END: Micros = 120 * SECOND;
/// Up to this many slots each end on time. Further ones share an end with those that end in the same
/// eighth of a period, so that a bucket stays small with any number of them.
const EXACT_SLOTS: usize = 8;
/// Only rules with different periods, on one bucket, can come to this many.
const MOST_GROUPS: usize = 24;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bucket {
    /// `used` includes the leased tokens.
    pub usage: Usage,
    /// Any number of leases, in a few groups that end one after the other. A lease is in the first
    /// group that ends no sooner than it does.
    pub leased: Vec<Leased>,
    /// The end of its lockout, or 0.
    pub locked_until: Micros,
    /// Room beyond the limit. A window has it until it ends, and a token bucket until it is used.
    pub granted: u64,
}

/// Tokens that are out until `ends_at`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Leased {
    pub ends_at: Micros,
    pub tokens: u64,
}

impl From<Usage> for Bucket {
    fn from(usage: Usage) -> Self {
        Self {
            usage,
            ..Self::default()
        }
    }
}

impl Bucket {
    pub fn leased_tokens(&self) -> u64 {
        self.leased.iter().map(|group| group.tokens).sum()
    }

    /// Whether forgetting it would change nothing.
    pub fn is_unused(&self) -> bool {
        self.usage.is_unused() && self.locked_until == 0 && self.granted == 0
    }

    /// When a store can forget it. Slots are kept a while past their end, for the next call to count.
    pub fn expires_at(&self, limit: &Limit) -> Micros {
        let kept = match limit.algorithm() {
            Algorithm::Concurrency if !self.leased.is_empty() => {
                limit.period().micros().min(60 * SECOND)
            }
            Algorithm::FixedWindow | Algorithm::SlidingWindow => limit.windows().kept_after_end(),
            Algorithm::TokenBucket if self.granted > 0 => LONGEST_REFILL,
            Algorithm::Concurrency | Algorithm::TokenBucket => 0,
        };
        self.full_at(limit) + kept
    }

    /// When it will be as new.
    pub(super) fn full_at(&self, limit: &Limit) -> Micros {
        let leased_until = self.leased.last().map_or(0, |group| group.ends_at);
        limit
            .full_at(self.usage)
            .max(self.locked_until)
            .max(leased_until)
    }

    /// Brings it up to `now`, and returns how many leased tokens have reached their end meanwhile.
    /// They count as spent at that end.
    #[inline]
    pub fn advance(&mut self, limit: &Limit, now: Micros) -> u64 {
        if self.granted > 0
            && limit.algorithm().is_window()
            && now >= limit.windows().begun_at(self.usage.at).end
        {
            self.spend_grant(limit);
            self.granted = 0;
        }
        let mut ended = 0;
        match self.leased.is_empty() {
            true => self.usage = limit.advance(self.usage, now),
            false => ended = self.advance_leased(limit, now),
        }
        self.usage.owes &= self.usage.used > limit.capacity();
        if self.locked_until <= now {
            self.locked_until = 0;
        }
        ended
    }

    /// Pays from the grant for what is in use above the limit, so that those tokens neither refill nor
    /// become debt. A token bucket does so after each charge, and a window at its end.
    #[cold]
    pub(super) fn spend_grant(&mut self, limit: &Limit) {
        let spent = self.paid_by_grant(limit);
        self.usage.used -= spent;
        self.granted -= spent;
    }

    pub(super) fn paid_by_grant(&self, limit: &Limit) -> u64 {
        let covered = limit.capacity().max(self.leased_tokens());
        self.usage.used.saturating_sub(covered).min(self.granted)
    }

    #[cold]
    fn advance_leased(&mut self, limit: &Limit, now: Micros) -> u64 {
        if limit.algorithm() != Algorithm::Concurrency {
            let ends = self.leased.iter_mut().map(|group| &mut group.ends_at);
            ends.for_each(|ends_at| *ends_at = (*ends_at).min(now + LATEST_END));
        }
        let mut ended = 0;
        while let Some(&first) = self.leased.first() {
            let until = now.min(first.ends_at.saturating_sub(1));
            self.usage =
                limit
                    .arithmetic()
                    .advance_leased(limit, self.usage, self.leased_tokens(), until);
            if now < first.ends_at {
                return ended;
            }
            ended += self.leased.remove(0).tokens;
        }
        self.usage = limit.advance(self.usage, now);
        ended
    }

    /// When `tokens` will be there, given that they fit the capacity but are not there now. For
    /// slots that is the latest time, since one may be settled sooner.
    pub(super) fn available_at(&self, limit: &Limit, tokens: u64) -> Micros {
        if limit.algorithm() != Algorithm::Concurrency {
            return limit.arithmetic().available_at(limit, self.usage, tokens);
        }
        let mut in_use = self.usage.used;
        let makes_room = |group: &&Leased| {
            in_use -= group.tokens;
            in_use + tokens <= limit.capacity()
        };
        self.leased
            .iter()
            .find(makes_room)
            .map_or(0, |group| group.ends_at)
    }

    /// Applies `change` to the tokens that are not leased, which are all that a refund may return.
    pub(super) fn change_unleased(&mut self, change: impl FnOnce(Usage) -> Usage) {
        self.usage = self.usage.apart_from(self.leased_tokens(), change);
    }

    /// Returns those of `cost` tokens that have not come back on their own, as all have by `lapses_at`.
    pub(super) fn give_back(&mut self, limit: &Limit, cost: u64, lapses_at: Micros, now: Micros) {
        let (arithmetic, now) = (limit.arithmetic(), now.max(self.usage.at));
        if now < lapses_at {
            self.change_unleased(|usage| arithmetic.give_back(limit, usage, cost, now, lapses_at));
        }
    }

    /// Leaves only the leases that are still running.
    pub(super) fn reset(&mut self, now: Micros) {
        self.leased.retain(|group| now < group.ends_at);
        self.locked_until = 0;
        self.usage = Usage {
            at: self.usage.at,
            used: self.leased_tokens(),
            ..Usage::default()
        };
    }

    pub(super) fn lease(&mut self, limit: &Limit, tokens: u64, ends_at: Micros) {
        self.usage.used += tokens;
        if let Some(group) = self
            .leased
            .iter_mut()
            .find(|group| ends_at <= group.ends_at)
        {
            group.tokens += tokens;
            return;
        }
        let count = self.leased.len();
        let eighth = |time| time / (limit.period().micros() / 8);
        let is_extended = |last: &&mut Leased| match limit.algorithm() {
            Algorithm::Concurrency => {
                count >= MOST_GROUPS
                    || count >= EXACT_SLOTS && eighth(last.ends_at) == eighth(ends_at)
            }
            // The first of two is never extended, so a crashed replica's tokens are freed within two
            // lease lengths.
            _ => count >= 2,
        };
        match self.leased.last_mut().filter(is_extended) {
            Some(last) => (last.ends_at, last.tokens) = (ends_at, last.tokens + tokens),
            None => self.leased.push(Leased { ends_at, tokens }),
        }
    }

    /// Of the lease that ends at `ends_at`, frees `unused` tokens and lets `spent` ones refill.
    pub(super) fn release(&mut self, ends_at: Micros, unused: u64, spent: u64) {
        if let Some(group) = self
            .leased
            .iter_mut()
            .find(|group| ends_at <= group.ends_at)
        {
            self.usage.used -= unused.min(group.tokens);
            group.tokens = group.tokens.saturating_sub(unused + spent);
            self.leased.retain(|group| group.tokens > 0);
        }
    }
}
