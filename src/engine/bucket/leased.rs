//! The part of a bucket that replicas have leased: tokens that they took ahead of their calls.
//!
//! A leased token is in use from the start, but does not begin to refill until its replica reports
//! it spent or its lease ends. Otherwise a bucket of 100 could lend 10, refill, and then admit 100
//! in the same moment in which those 10 are spent.

use super::period::SECOND;
use super::{Limit, Micros, Usage};

/// No lease ends further ahead than this, unless the clock has stepped back.
const LATEST_END: Micros = 120 * SECOND;

/// All that is stored of a bucket.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bucket {
    /// `used` includes the leased tokens.
    pub usage: Usage,
    /// Any number of leases, in two groups. A lease is in the first if it ends no later than that
    /// does, and otherwise extends the second. The first is never extended, so the tokens of a
    /// replica that has crashed are freed within two lease lengths.
    pub leased: [Leased; 2],
}

/// Tokens that replicas may spend until `ends_at`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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
        self.leased[0].tokens + self.leased[1].tokens
    }

    /// The bucket as of `now`. The tokens of a lease that has ended count as spent at its end.
    #[inline]
    pub fn advance(self, limit: &Limit, now: Micros) -> Self {
        match self.leased_tokens() {
            0 => limit.advance(self.usage, now).into(),
            _ => self.advance_leased(limit, now),
        }
    }

    #[cold]
    fn advance_leased(mut self, limit: &Limit, now: Micros) -> Self {
        while let leased @ 1.. = self.leased_tokens() {
            let [first, second] = self.leased.map(|group| Leased {
                ends_at: group.ends_at.min(now + LATEST_END),
                ..group
            });
            let until = now.min(first.ends_at.saturating_sub(1));
            let arithmetic = limit.arithmetic();
            self.usage = arithmetic.advance_leased(limit, self.usage, leased, until);
            if now < first.ends_at {
                self.leased = [first, second];
                return self;
            }
            self.leased = [second, Leased::default()];
        }
        limit.advance(self.usage, now).into()
    }

    /// Applies `change` to the tokens that are not leased, which are all that a refund may return.
    pub(super) fn change_unleased(&mut self, change: impl FnOnce(Usage) -> Usage) {
        self.usage = self.usage.apart_from(self.leased_tokens(), change);
    }

    pub(super) fn lease(&mut self, tokens: u64, ends_at: Micros) {
        let is_first = self.leased_tokens() == 0;
        let [first, second] = &mut self.leased;
        let group = match is_first || ends_at <= first.ends_at {
            true => first,
            false => second,
        };
        group.ends_at = group.ends_at.max(ends_at);
        group.tokens += tokens;
        self.usage.used += tokens;
    }

    /// Of the lease that ends at `ends_at`, frees `unused` tokens and lets `spent` ones refill.
    pub(super) fn release(&mut self, ends_at: Micros, unused: u64, spent: u64) {
        if let Some(group) = self.leased.iter_mut().find(|g| ends_at <= g.ends_at) {
            self.usage.used -= unused.min(group.tokens);
            group.tokens = group.tokens.saturating_sub(unused + spent);
        }
        if self.leased_tokens() == 0 {
            self.leased = Default::default();
        }
    }
}
