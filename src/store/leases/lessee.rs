//! What this replica has leased of one bucket, and when it asks for more. Time is passed in.
//!
//! Tokens are written off here before the remote store is told of them, and it is told only once.
//! So a lost message can leave tokens idle, but never lets one be used twice.

use std::time::Duration;

use tokio::time::Instant;

use super::demand::Demand;
use crate::engine::bucket::{
    Action, Algorithm, Charge, LeaseLength, Limit, Micros, Outcome, Role, Wait,
};

/// Work that is not urgent waits for the next multiple of this, so that it shares a round trip.
pub(super) const TICK: Duration = Duration::from_millis(20);
/// A lease is renewed when it is down to the tokens for this long.
const LEAD: Duration = Duration::from_millis(100);
/// The store keeps a lease this much longer than we use it, so that what is unused can get back.
const GRACE: Duration = Duration::from_secs(1);
/// The pause after a request that got no answer.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub(super) struct Lessee {
    demand: Demand,
    /// The store's latest word on the bucket, and when it came. It is boxed because most buckets are never busy.
    seen: Option<Box<(Outcome, Instant)>>,
    /// Oldest first. One that is running out overlaps the next.
    leases: Vec<Lease>,
    is_renewing: bool,
    paused_until: Instant,
}

struct Lease {
    /// It pays only for calls under this limit, so an edit takes effect at once.
    limit: Limit,
    /// On the store's clock.
    ends_at: Micros,
    /// When it was asked for, which no two of a bucket's leases share.
    asked_at: Instant,
    renew_at: Instant,
    expires: Instant,
    /// It expires with its window, when there is nothing to return its tokens to.
    ends_with_window: bool,
    size: u64,
    left: u64,
    /// Taken by calls that still wait for their other charges.
    reserved: u64,
    /// Taken by admitted calls, and not yet reported.
    spent: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Reserved {
    lease: Instant,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Renewal {
    Now,
    /// At the next [`TICK`].
    Soon,
}

impl Lessee {
    pub fn new(now: Instant) -> Self {
        Self {
            demand: Demand::new(now),
            seen: None,
            leases: Vec::new(),
            is_renewing: false,
            paused_until: now,
        }
    }

    pub fn has_leases(&self) -> bool {
        self.is_renewing || !self.leases.is_empty()
    }

    pub fn is_idle(&self, now: Instant) -> bool {
        !self.has_leases() && self.demand.has_ceased(now)
    }

    /// Counts the charge as demand, and takes its cost from a lease if one has enough.
    pub fn reserve(&mut self, charge: &Charge, now: Instant) -> Option<Reserved> {
        self.demand.add(charge, now);
        let pays = |lease: &&mut Lease| lease.serves(charge, now) && lease.left >= charge.cost;
        let lease = self.leases.iter_mut().find(pays)?;
        let (seen, seen_at) = **self.seen.as_ref()?;
        (lease.left, lease.reserved) = (lease.left - charge.cost, lease.reserved + charge.cost);
        let (lease, age) = (lease.asked_at, now - seen_at);
        let remaining = seen.remaining + self.left(charge, now);
        let outcome = Outcome {
            wait: Wait::None,
            remaining: remaining.min(charge.limit.capacity() + seen.granted - charge.cost),
            reset_after: seen.reset_after.saturating_sub(age.as_micros() as Micros),
            undo: None,
            ..seen
        };
        Some(Reserved { lease, outcome })
    }

    /// Spends what a call has reserved if it was admitted, and otherwise puts that back.
    pub fn finish(&mut self, reserved: &Reserved, cost: u64, admitted: bool) {
        if let Some(lease) = self
            .leases
            .iter_mut()
            .find(|l| l.asked_at == reserved.lease)
        {
            lease.reserved = lease.reserved.saturating_sub(cost);
            *if admitted {
                &mut lease.spent
            } else {
                &mut lease.left
            } += cost;
        }
    }

    /// A reset leaves leased tokens in use, since the store cannot tell which are spent. Reporting
    /// those would bring back usage from before the reset, so they become unspent. The next call
    /// renews the lease, which fetches the new balance.
    pub fn forget_spent(&mut self, now: Instant) {
        for lease in &mut self.leases {
            lease.left += std::mem::take(&mut lease.spent);
            lease.renew_at = now;
        }
    }

    pub fn saw(&mut self, outcome: Outcome, now: Instant) {
        match &mut self.seen {
            Some(seen) => **seen = (outcome, now),
            None if self.demand.is_busy() => self.seen = Some((outcome, now).into()),
            None => {}
        }
    }

    /// Says whether a new lease is due. If so, [`Self::request`] and [`Self::receive`] must follow.
    pub fn start_renewal(&mut self, charge: &Charge, now: Instant) -> Option<Renewal> {
        if self.is_renewing || now < self.paused_until || !self.demand.is_busy() {
            return None;
        }
        let left = self.left(charge, now);
        let newest = self.leases.last().filter(|lease| lease.serves(charge, now));
        let is_due = newest.is_none_or(|lease| {
            let runs_low = left <= lease.size / 2 && left <= self.demand.tokens_in(LEAD, now);
            runs_low || left < charge.cost || now >= lease.renew_at
        });
        self.is_renewing = is_due && self.size(charge, now) >= 2 * charge.cost;
        self.is_renewing
            .then(|| match self.demand.tokens_in(2 * TICK, now) {
                soon_asked if soon_asked > left.max(charge.cost) => Renewal::Now,
                _ => Renewal::Soon,
            })
    }

    /// The same after a call that the store did not answer in time. A lease needs no hurry, so it may
    /// still get through, and a request for no tokens at least tells what the bucket has left.
    pub fn start_renewal_unseen(&mut self, now: Instant) -> Option<Renewal> {
        let is_due = !self.is_renewing && now >= self.paused_until && self.demand.is_busy();
        is_due.then(|| {
            (self.is_renewing, self.paused_until) = (true, now + RETRY_PAUSE);
            Renewal::Soon
        })
    }

    /// The charges that settle the old leases and, last, the one that asks for a new lease.
    pub fn request(&mut self, charge: &Charge, now: Instant) -> Vec<Charge> {
        let (mut request, size) = (
            self.release(charge, self.demand.tokens_in(LEAD, now), now),
            self.size(charge, now),
        );
        // If demand stops, a lease that was to be spent quickly is also returned quickly.
        let longest = charge.lease.duration().unwrap_or(LeaseLength::SHORTEST);
        let wanted = self.demand.time_for(size, now).saturating_mul(4);
        let length = (wanted.clamp(LeaseLength::SHORTEST, longest) + GRACE).as_micros() as Micros;
        request.push(in_background(charge, Action::Lease { length }, size));
        request
    }

    /// Takes the answer to the request that was sent at `asked_at`, and says when the new lease
    /// expires if it was granted.
    pub fn receive(
        &mut self,
        answer: Option<(&Charge, Outcome)>,
        asked_at: Instant,
    ) -> Option<Instant> {
        self.is_renewing = false;
        let Some((charge, outcome)) = answer else {
            self.paused_until = asked_at + RETRY_PAUSE;
            return None;
        };
        self.saw(outcome, asked_at);
        let (Action::Lease { length }, Some(Action::Release { ends_at, .. })) =
            (charge.action, outcome.undo)
        else {
            return None;
        };
        // The store read its clock after `asked_at`, so the lease cannot end there before it does here.
        let wanted = Duration::from_micros(length) - GRACE;
        let granted = Duration::from_micros(ends_at - outcome.now).saturating_sub(edge(charge));
        let expires = asked_at + wanted.min(granted);
        self.leases.push(Lease {
            limit: charge.limit,
            ends_at,
            asked_at,
            // If its window ends first, a renewal would end no later than it does.
            renew_at: match granted < wanted {
                true => expires,
                false => asked_at + wanted * 3 / 4,
            },
            expires,
            ends_with_window: granted < wanted && edge(charge).is_zero(),
            size: charge.cost,
            left: charge.cost,
            reserved: 0,
            spent: 0,
        });
        Some(expires)
    }

    /// The charges that report what has been spent, and return all but `keep` of the tokens.
    pub fn release(&mut self, charge: &Charge, mut keep: u64, now: Instant) -> Vec<Charge> {
        let mut releases = Vec::new();
        for lease in &mut self.leases {
            let kept = if lease.serves(charge, now) {
                lease.left.min(keep)
            } else {
                0
            };
            let spent = std::mem::take(&mut lease.spent);
            releases.extend(lease.give_up(charge, lease.left - kept, spent));
            keep -= kept;
        }
        self.leases.retain(|lease| lease.left + lease.reserved > 0);
        releases
    }

    /// The charges that return what is left of the leases that expire `by` then. No call has shown the
    /// current limit, so spent tokens are not reported, and begin to refill when their lease ends.
    pub fn expire(&mut self, charge: &Charge, by: Instant, now: Instant) -> Vec<Charge> {
        let expired = self.leases.extract_if(.., |lease| lease.expires <= by);
        expired
            .filter(|lease| now < lease.expires || !lease.ends_with_window)
            .filter_map(|mut lease| lease.give_up(charge, lease.left, 0))
            .collect()
    }

    fn left(&self, charge: &Charge, now: Instant) -> u64 {
        let usable = self.leases.iter().filter(|lease| lease.serves(charge, now));
        usable.map(|lease| lease.left).sum()
    }

    /// The tokens to ask for.
    fn size(&self, charge: &Charge, now: Instant) -> u64 {
        let Some((seen, seen_at)) = self.seen.as_deref() else {
            return 0;
        };
        // Half of what the store would grant, since others may take some before the request arrives.
        let size = self
            .demand
            .lease_size()
            .min(seen.remaining.saturating_sub(seen.granted) / (2 * Charge::LEASE_SHARE));
        if charge.limit.algorithm() == Algorithm::TokenBucket {
            return size;
        }
        // What is left when a window ends is lost, so each lease covers half of the way there.
        let to_go = charge.limit.windows().at(seen.now).end - seen.now;
        let to_go = Duration::from_micros(to_go).saturating_sub(now - *seen_at + edge(charge));
        let needed = self
            .demand
            .tokens_in(to_go, now)
            .saturating_sub(self.left(charge, now));
        size.min(needed.min(self.demand.tokens_in(TICK, now).max(needed / 2)))
    }
}

impl Lease {
    fn serves(&self, charge: &Charge, now: Instant) -> bool {
        now < self.expires && self.limit == charge.limit
    }

    fn give_up(&mut self, charge: &Charge, unused: u64, spent: u64) -> Option<Charge> {
        self.left -= unused;
        let ends_at = self.ends_at;
        (unused + spent > 0)
            .then(|| in_background(charge, Action::Release { ends_at, spent }, unused))
    }
}

/// How long before its window's end a lease must expire. A sliding window's count weighs on the next,
/// so unused tokens have to be back by then.
fn edge(charge: &Charge) -> Duration {
    match charge.limit.algorithm() {
        Algorithm::SlidingWindow => 2 * TICK,
        _ => Duration::ZERO,
    }
}

/// A charge on the same bucket that can deny no call.
fn in_background(charge: &Charge, action: Action, cost: u64) -> Charge {
    Charge {
        action,
        cost,
        role: Role::Shadow,
        hold: None,
        ..*charge
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::bucket::BucketId;

    #[test]
    fn what_was_spent_before_a_reset_is_returned_as_unused() {
        let (now, charge) = (Instant::now(), Charge::refill(BucketId(1)));
        let (mut lessee, expires) = (Lessee::new(now), now + GRACE);
        lessee.leases.push(Lease {
            limit: charge.limit,
            ends_at: 7,
            asked_at: now,
            renew_at: expires,
            expires,
            ends_with_window: false,
            size: 10,
            left: 4,
            reserved: 0,
            spent: 6,
        });
        lessee.forget_spent(now);
        let returned = lessee.release(&charge, 0, now);
        let (ends_at, spent) = (7, 0);
        assert_eq!(
            Vec::from_iter(returned.iter().map(|charge| (charge.action, charge.cost))),
            [(Action::Release { ends_at, spent }, 10)]
        );
    }
}
