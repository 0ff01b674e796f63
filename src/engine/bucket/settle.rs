//! Applies one call's charges together. A denied call takes nothing, but its overdrafts, refunds and
//! settlements still apply.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::{
    Action, Algorithm, Bucket, Charge, HoldEvent, MAX_TOKENS, Micros, Outcome, Usage, Wait, admits,
    hold,
};

/// How far one charge has got.
#[derive(Default)]
struct Step {
    bucket: usize,
    record: Option<usize>,
    fits: bool,
    is_taken: bool,
    delay: Micros,
    hold: Option<HoldEvent>,
    ended_leases: u64,
}

/// `slots` has the place in `buckets` of each of [`Charge::ids`], for one charge after the other.
pub fn settle(
    charges: &[Charge],
    mut slots: &[usize],
    buckets: &mut [Bucket],
    now: Micros,
) -> Vec<Outcome> {
    let mut steps = SmallVec::<Step, 4>::new();
    let mut inherited = None;
    for charge in charges {
        let mut next_slot = || *slots.split_off_first().expect("each id has a slot");
        let mut step = Step {
            record: charge.hold.map(|_| next_slot()),
            bucket: next_slot(),
            fits: true,
            ..Step::default()
        };
        let (bucket, limit) = (&mut buckets[step.bucket], &charge.limit);
        if charge.advances() {
            step.ended_leases = bucket.advance(limit, now);
        }
        if let Some((inherited, granted)) = inherited.take() {
            if limit.algorithm().is_window() {
                bucket.granted = granted;
            }
            bucket.usage = limit.arithmetic().inherit(bucket.usage, inherited);
            if limit.algorithm() != Algorithm::Concurrency {
                bucket.advance(limit, now);
            }
        }
        if charge.action == Action::Inherit {
            let Bucket { usage, granted, .. } = advanced(bucket, charge, now);
            inherited = Some((
                Usage {
                    owes: false,
                    ..usage
                },
                granted,
            ));
        }
        step.prepare(&with_grant(charge, bucket), buckets, now);
        steps.push(step);
    }

    let admitted = admits(
        charges
            .iter()
            .zip(&steps)
            .map(|(charge, step)| (charge.role, step.fits)),
    );
    let finish = |(charge, step): (&Charge, &mut Step)| {
        let raised = with_grant(charge, &buckets[step.bucket]);
        match charge.action {
            Action::Take if admitted && step.fits => step.take(&raised, buckets, now),
            Action::Take => step.hold = None,
            Action::Overdraw => {
                let usage = &mut buckets[step.bucket].usage;
                *usage = raised.limit.take(*usage, charge.cost);
            }
            _ => {}
        }
        let (bucket, is_token_bucket) = (
            &mut buckets[step.bucket],
            charge.limit.algorithm() == Algorithm::TokenBucket,
        );
        if bucket.granted > 0 && is_token_bucket && charge.advances() {
            bucket.spend_grant(&charge.limit);
        }
        match charge.advances() {
            true => step.outcome(charge, bucket, now),
            false => step.outcome(charge, &advanced(bucket, charge, now), now),
        }
    };
    charges.iter().zip(&mut steps).map(finish).collect()
}

/// The charge under its limit as the bucket's grant raises that. A grant is never leased.
#[inline]
fn with_grant<'a>(charge: &'a Charge, bucket: &Bucket) -> Cow<'a, Charge> {
    match (bucket.granted, charge.action) {
        (0, _) | (_, Action::Lease { .. }) => Cow::Borrowed(charge),
        (granted, _) => Cow::Owned(Charge {
            limit: charge.limit.with_grant(granted),
            ..*charge
        }),
    }
}

fn advanced(bucket: &Bucket, charge: &Charge, now: Micros) -> Bucket {
    let mut bucket = bucket.clone();
    bucket.advance(&charge.limit, now);
    bucket
}

/// The time until the bucket has room for the charge, which must not be above its capacity.
fn wait_for_room(charge: &Charge, bucket: &Bucket, now: Micros) -> Micros {
    match charge.needs() {
        needs if needs <= charge.limit.remaining(bucket.usage, now) => 0,
        needs => bucket
            .available_at(&charge.limit, needs)
            .saturating_sub(now),
    }
}

/// The same under the limit as the bucket's grant raises it, or `None` if there will never be room.
fn wait_with_grant(charge: &Charge, bucket: &Bucket, now: Micros) -> Option<Micros> {
    let raised = with_grant(charge, bucket);
    let room = raised.limit.capacity().checked_sub(charge.needs())?;
    if bucket.granted > 0 && charge.limit.algorithm().is_window() {
        let end = charge.limit.windows().begun_at(bucket.usage.at).end;
        // A wait that outlasts the window outlasts the grant too.
        if bucket.usage.used > room || now + wait_for_room(&raised, bucket, now) >= end {
            return Some(end - now + wait_with_grant(charge, &advanced(bucket, charge, end), end)?);
        }
    }
    Some(wait_for_room(&raised, bucket, now))
}

impl Step {
    /// Does the part of a charge that does not wait for its call's decision.
    fn prepare(&mut self, charge: &Charge, buckets: &mut [Bucket], now: Micros) {
        let (limit, cost, arithmetic) = (&charge.limit, charge.cost, charge.limit.arithmetic());
        let record = self.record.map(|slot| buckets[slot].usage);
        let open_hold = record.filter(|&record| hold::is_open(record, limit, now));
        let bucket = &mut buckets[self.bucket];
        match charge.action {
            Action::Take | Action::Overdraw => match open_hold {
                Some(record) => self.repeat(charge, record, now),
                None => self.check(charge, bucket, now),
            },
            Action::Lease { length } => {
                self.fits = limit.remaining(bucket.usage, now) >= charge.needs();
                self.is_taken = self.fits && cost > 0;
                if self.is_taken {
                    bucket.lease(
                        limit,
                        cost,
                        arithmetic.lease_end(limit, bucket.usage, now + length),
                    );
                }
            }
            Action::Refund => bucket.change_unleased(|usage| arithmetic.refund(usage, cost)),
            Action::Reset => bucket.reset(now),
            Action::Grant { revokes: false } => {
                bucket.granted = MAX_TOKENS.min(bucket.granted + cost)
            }
            Action::Grant { revokes: true } => bucket.granted = bucket.granted.saturating_sub(cost),
            Action::Record => bucket.usage = arithmetic.record(limit, bucket.usage, cost, now),
            Action::GiveBack { lapses_at } => bucket.give_back(limit, cost, lapses_at, now),
            Action::Release { ends_at, spent } if now < ends_at => {
                bucket.release(ends_at, cost, spent)
            }
            Action::Release { .. } | Action::Inherit => {}
            Action::Settle { .. } | Action::Cancel => {
                self.hold = Some(HoldEvent::Unknown);
                if let Some((record, slot)) = open_hold.zip(self.record) {
                    let cost = match charge.action {
                        Action::Settle { replaces: true } => cost,
                        Action::Settle { replaces: false } => record.used,
                        _ => 0,
                    };
                    hold::settle(bucket, limit, record, cost, now);
                    (buckets[slot], self.hold) = (Bucket::default(), Some(HoldEvent::Settled));
                }
            }
        }
    }

    /// Finds out whether the cost fits, now or within `max_wait`, and starts a lockout if not.
    fn check(&mut self, charge: &Charge, bucket: &mut Bucket, now: Micros) {
        let (limit, needs) = (&charge.limit, charge.needs());
        self.fits = limit.remaining(bucket.usage, now) >= needs;
        let could_fit = needs <= limit.capacity();
        // Leased tokens do not refill, so there is no telling when those will be back.
        if !self.fits && charge.max_wait > 0 && bucket.leased_tokens() + needs <= limit.capacity() {
            self.delay = wait_for_room(charge, bucket, now);
            self.fits = self.delay <= charge.max_wait.into();
        }
        if charge.lockout > 0 {
            let latest = now + 1_000 * Micros::from(charge.lockout);
            bucket.locked_until = match bucket.locked_until {
                0 if !self.fits && could_fit && charge.cost > 0 => latest,
                running => running.min(latest),
            };
            self.fits &= bucket.locked_until == 0;
        }
    }

    /// The same call has been admitted before, and is told what is left of its wait.
    fn repeat(&mut self, charge: &Charge, record: Usage, now: Micros) {
        self.hold = Some(HoldEvent::Renewed);
        if charge.max_wait > 0 {
            let refill = charge.limit.refill.time_for(charge.limit.capacity());
            self.delay = (hold::lapses_at(record, &charge.limit) + 1).saturating_sub(now + refill);
        }
    }

    fn take(&mut self, charge: &Charge, buckets: &mut [Bucket], now: Micros) {
        let (limit, cost) = (&charge.limit, charge.cost);
        let renewed = self
            .record
            .filter(|_| self.hold.is_some())
            .map(|slot| buckets[slot].usage);
        let bucket = &mut buckets[self.bucket];
        if limit.algorithm() == Algorithm::Concurrency {
            renewed.inspect(|record| bucket.release(record.at, 1, 0));
            if cost > 0 {
                bucket.lease(limit, 1, now + limit.period().micros());
            }
        } else if renewed.is_some() {
            return;
        } else if charge.max_wait > 0 {
            bucket.usage = limit.take_on_credit(bucket.usage, cost);
        } else {
            bucket.usage = limit.take(bucket.usage, cost);
        }
        self.is_taken = renewed.is_none() && (cost > 0 || self.record.is_some());
        if let Some(slot) = self.record {
            buckets[slot] = hold::record_of(cost, bucket, limit, now).into();
            self.hold.get_or_insert(HoldEvent::Opened);
        }
    }

    fn outcome(&self, charge: &Charge, bucket: &Bucket, now: Micros) -> Outcome {
        let (limit, arithmetic, usage) = (&charge.limit, charge.limit.arithmetic(), bucket.usage);
        // A rule that no longer has a lockout is not held to one.
        let locked_until = if charge.lockout > 0 {
            bucket.locked_until
        } else {
            0
        };
        let wait = match self.fits {
            true => Wait::None,
            false => wait_with_grant(charge, bucket, now).map_or(Wait::Forever, |for_room| {
                let for_room = for_room.saturating_sub(charge.max_wait.into());
                Wait::For(for_room.max(locked_until.saturating_sub(now)))
            }),
        };
        let undo = || match charge.action {
            Action::Lease { length } => Action::Release {
                ends_at: arithmetic.lease_end(limit, usage, now + length),
                spent: 0,
            },
            _ if charge.hold.is_some() => Action::Cancel,
            _ => Action::GiveBack {
                lapses_at: arithmetic.lapses_at(limit, usage),
            },
        };
        Outcome {
            wait,
            delay: if self.fits {
                self.delay.try_into().unwrap_or(u32::MAX)
            } else {
                0
            },
            remaining: if locked_until > 0 {
                0
            } else {
                (limit.capacity() + bucket.granted).saturating_sub(limit.in_use(usage, now))
            },
            reset_after: match limit.algorithm() {
                Algorithm::Concurrency => bucket.full_at(limit),
                _ if bucket.granted > 0 => {
                    let used = usage.used - bucket.paid_by_grant(limit);
                    limit.full_at(Usage { used, ..usage }).max(locked_until)
                }
                _ => limit.full_at(usage).max(locked_until),
            }
            .saturating_sub(now),
            undo: self.is_taken.then(undo),
            usage,
            now,
            locked_until,
            granted: bucket.granted,
            hold: self.hold,
            expired_slots: match limit.algorithm() {
                Algorithm::Concurrency => self.ended_leases.try_into().unwrap_or(u32::MAX),
                _ => 0,
            },
        }
    }
}
