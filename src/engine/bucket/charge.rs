//! Settles one call's charges together. A denied call takes nothing, but its overdrafts and refunds
//! still apply.

use super::{Bucket, BucketId, LeaseLength, Limit, MAX_TOKENS, Micros, Usage};

/// What a call asks of one bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Charge {
    pub bucket: BucketId,
    pub limit: Limit,
    /// At most [`Charge::MAX_COST`]. A cost of 0 takes nothing, and fits if one token is left.
    pub cost: u64,
    pub action: Action,
    pub role: Role,
    pub on_failure: FailurePolicy,
    pub lease: LeaseLength,
    /// A digest of the rule's name, by which a full store shares its room among the rules.
    pub rule: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    /// Takes the cost if the call is admitted.
    Take,
    /// Takes the cost in any case, going into debt if need be.
    Overdraw,
    Refund,
    /// Adds tokens that a replica admitted without Redis, before the call's other charges are tried.
    Record,
    /// Undoes a `Take` whose call was denied after all, by another shard or by the failure policy.
    GiveBack {
        lapses_at: Micros,
    },
    /// Leaves its bucket as it is, and passes its usage on to the charge that follows, whose bucket
    /// must be in the same partition.
    Inherit,
    /// Takes the cost for a replica to spend within `length`, whatever the call's other charges do.
    /// It fits only if it is a small share of what is left: see [`Charge::LEASE_SHARE`].
    Lease {
        length: Micros,
    },
    /// Returns the cost, as unused tokens of the lease that `ends_at`, and reports `spent` others.
    /// With none spent it makes no use of the charge's limit, which may since have been edited.
    Release {
        ends_at: Micros,
        spent: u64,
    },
}

/// Whether a charge that does not fit denies its call, or is only reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Role {
    /// The call is denied unless this charge fits.
    Enforce,
    /// The call is denied only if none of its quota charges fits.
    Quota,
    /// It is counted and reported, but denies nothing.
    Shadow,
}

/// What a call gets when Redis gives no answer. Among a call's rules the greatest wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FailurePolicy {
    Allow,
    /// Limit from this replica's memory.
    Local,
    Error,
    Deny,
}

/// How a charge went, and the state in which it left its bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub wait: Wait,
    pub remaining: u64,
    /// The time until the bucket is full again.
    pub reset_after: Micros,
    /// What would undo the charge, if it was a `Take` or a `Lease` that took something.
    pub undo: Option<Action>,
    pub usage: Usage,
    /// The time on the store's clock.
    pub now: Micros,
}

/// How long a charge has to wait. The order is from loosest to tightest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wait {
    /// It fitted.
    None,
    /// It will fit after exactly this long, if nothing else is charged meanwhile.
    For(Micros),
    /// It costs more than the bucket holds.
    Forever,
}

impl Charge {
    /// Enough to empty, or to refill, any bucket. A larger cost would do the same, so it is cut to this.
    pub const MAX_COST: u64 = 4 * MAX_TOKENS;

    /// A lease gets a quarter of what is left at most, so that a nearly empty bucket lends nothing.
    pub const LEASE_SHARE: u64 = 4;

    /// A refund of all that is in use, whatever the bucket's algorithm.
    pub fn refill(bucket: BucketId) -> Self {
        Self {
            bucket,
            limit: Limit::one_a_second(),
            cost: Self::MAX_COST,
            action: Action::Refund,
            role: Role::Shadow,
            on_failure: FailurePolicy::Local,
            lease: LeaseLength::OFF,
            rule: 0,
        }
    }

    /// Whether the charge applies even when its call is denied or its caller has gone.
    pub fn is_unconditional(&self) -> bool {
        !matches!(self.action, Action::Take | Action::Inherit)
    }

    /// Drops the charges that depend on the decision, and returns the new place of each one that is
    /// kept. An `Inherit` stays if the charge that it passes its usage to does.
    pub fn keep_unconditional(charges: &mut Vec<Self>) -> Vec<Option<usize>> {
        let is_kept = |at: usize| {
            let deciding = at + usize::from(charges[at].action == Action::Inherit);
            charges.get(deciding).is_some_and(Self::is_unconditional)
        };
        let mut free = 0..;
        let place = |at| if is_kept(at) { free.next() } else { None };
        let places: Vec<_> = (0..charges.len()).map(place).collect();
        let mut kept = places.iter().map(Option::is_some);
        charges.retain(|_| kept.next() == Some(true));
        places
    }

    /// How it would go, alone, on a bucket with this usage.
    pub fn try_on(&self, usage: Usage, now: Micros) -> Outcome {
        settle(&[*self], &[0], &mut [usage.into()], now)[0]
    }

    fn needs(&self) -> u64 {
        match self.action {
            Action::Lease { .. } => Self::LEASE_SHARE * self.cost.max(1),
            _ => self.cost.max(1),
        }
    }

    /// Whether settling it brings the stored bucket up to date under its limit.
    fn advances(&self) -> bool {
        !matches!(
            self.action,
            Action::Inherit | Action::Release { spent: 0, .. }
        )
    }
}

impl Outcome {
    pub fn fits(&self) -> bool {
        self.wait == Wait::None
    }
}

/// Whether a call goes ahead, given each charge's role and whether it fits.
pub fn admits(charges: impl IntoIterator<Item = (Role, bool)>) -> bool {
    let mut quota = None;
    for (role, fits) in charges {
        match role {
            Role::Enforce if !fits => return false,
            Role::Quota => quota = Some(fits || quota == Some(true)),
            Role::Enforce | Role::Shadow => {}
        }
    }
    quota != Some(false)
}

/// Applies one call's charges. `slots[i]` is the place in `buckets` of the bucket of `charges[i]`.
pub fn settle(
    charges: &[Charge],
    slots: &[usize],
    buckets: &mut [Bucket],
    now: Micros,
) -> Vec<Outcome> {
    let mut fits = smallvec::SmallVec::<bool, 16>::new();
    let mut inherited = None;
    for (charge, &slot) in charges.iter().zip(slots) {
        let bucket = &mut buckets[slot];
        if charge.advances() {
            *bucket = bucket.advance(&charge.limit, now);
        }
        if let Some(inherited) = inherited.take() {
            bucket.usage = charge.limit.arithmetic().inherit(bucket.usage, inherited);
        }
        if charge.action == Action::Inherit {
            inherited = Some(bucket.advance(&charge.limit, now).usage);
        }
        fits.push(apply(charge, bucket, now));
    }

    let admitted = admits(charges.iter().map(|c| c.role).zip(fits.iter().copied()));
    let charges = charges.iter().zip(slots).zip(fits);
    charges
        .map(|((charge, &slot), fits)| {
            let bucket = &mut buckets[slot];
            let taken = match charge.action {
                Action::Take => admitted && fits,
                Action::Lease { .. } => fits,
                _ => false,
            };
            if taken && charge.action == Action::Take || charge.action == Action::Overdraw {
                bucket.usage = charge.limit.take(bucket.usage, charge.cost);
            }
            let usage = match charge.advances() {
                true => bucket.usage,
                false => bucket.advance(&charge.limit, now).usage,
            };
            outcome(charge, usage, fits, taken, now)
        })
        .collect()
}

/// Does the part of a charge that does not wait for its call's decision, and says whether it fits.
fn apply(charge: &Charge, bucket: &mut Bucket, now: Micros) -> bool {
    let (limit, cost, arithmetic) = (&charge.limit, charge.cost, charge.limit.arithmetic());
    match charge.action {
        Action::Take | Action::Overdraw | Action::Lease { .. } => {
            let fits = limit.remaining(bucket.usage, now) >= charge.needs();
            if let (Action::Lease { length }, true, 1..) = (charge.action, fits, cost) {
                bucket.lease(
                    cost,
                    arithmetic.lease_end(limit, bucket.usage, now + length),
                );
            }
            return fits;
        }
        Action::Refund => bucket.change_unleased(|usage| arithmetic.refund(usage, cost)),
        Action::Record => bucket.usage = arithmetic.record(limit, bucket.usage, cost, now),
        Action::GiveBack { lapses_at } => {
            let now = now.max(bucket.usage.at);
            if now < lapses_at {
                bucket.change_unleased(|usage| {
                    arithmetic.give_back(limit, usage, cost, now, lapses_at)
                });
            }
        }
        Action::Release { ends_at, spent } if now < ends_at => bucket.release(ends_at, cost, spent),
        Action::Release { .. } | Action::Inherit => {}
    }
    true
}

fn outcome(charge: &Charge, usage: Usage, fits: bool, taken: bool, now: Micros) -> Outcome {
    let (limit, arithmetic) = (&charge.limit, charge.limit.arithmetic());
    let remaining = limit.remaining(usage, now);
    let wait = match charge.needs() {
        _ if fits => Wait::None,
        needs if needs > limit.capacity() => Wait::Forever,
        // A refund later in the same call made room.
        needs if needs <= remaining => Wait::For(0),
        needs => Wait::For(
            arithmetic
                .available_at(limit, usage, needs)
                .saturating_sub(now),
        ),
    };
    Outcome {
        wait,
        remaining,
        reset_after: limit.full_at(usage).saturating_sub(now),
        undo: (taken && charge.cost > 0).then(|| match charge.action {
            Action::Lease { length } => Action::Release {
                ends_at: arithmetic.lease_end(limit, usage, now + length),
                spent: 0,
            },
            _ => Action::GiveBack {
                lapses_at: arithmetic.lapses_at(limit, usage),
            },
        }),
        usage,
        now,
    }
}
