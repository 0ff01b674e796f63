//! What a call asks of a bucket, and what comes of that.

use super::{Bucket, BucketId, Hold, HoldEvent, LeaseLength, Limit, MAX_TOKENS, Micros, Usage};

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
    /// With a `Take`, a `Settle` or a `Cancel`.
    pub hold: Option<Hold>,
    /// A `Take` on a token bucket also fits if there will be room within this many microseconds.
    pub max_wait: u32,
    /// A denial shuts the bucket for this many milliseconds.
    pub lockout: u32,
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
    /// Frees all that is not leased, and ends a lockout. A grant stays.
    /// It makes no use of the charge's limit.
    Reset,
    /// Ends the hold. If `replaces`, the cost takes the place of its estimate.
    Settle {
        replaces: bool,
    },
    /// Makes room for the cost beyond the limit or, with `revokes`, takes that much room back.
    Grant {
        revokes: bool,
    },
    /// Undoes a `Take` that opened a hold, as `GiveBack` undoes any other.
    Cancel,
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
    /// It fitted by way of `max_wait`, and its caller must let this many microseconds pass.
    pub delay: u32,
    pub remaining: u64,
    /// The time until the bucket is full again.
    pub reset_after: Micros,
    /// What would undo the charge, if it was a `Take` or a `Lease` that took something.
    pub undo: Option<Action>,
    pub usage: Usage,
    /// The time on the store's clock.
    pub now: Micros,
    /// The end of the bucket's lockout, or 0.
    pub locked_until: Micros,
    /// The room that the bucket has beyond its limit. `remaining` includes it.
    pub granted: u64,
    pub hold: Option<HoldEvent>,
    /// The bucket's slots that were found to have ended unsettled.
    pub expired_slots: u32,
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

    /// Frees all that is in use, whatever the bucket's algorithm.
    pub fn refill(bucket: BucketId) -> Self {
        Self {
            bucket,
            limit: Limit::one_a_second(),
            cost: Self::MAX_COST,
            action: Action::Reset,
            role: Role::Shadow,
            on_failure: FailurePolicy::Local,
            lease: LeaseLength::OFF,
            hold: None,
            max_wait: 0,
            lockout: 0,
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

    /// What it reads, in the order of its slots: its hold's record if it has one, and its bucket.
    pub fn ids(&self) -> impl Iterator<Item = BucketId> + use<> {
        let record = self.hold.map(|hold| hold.record_on(self.bucket));
        record.into_iter().chain([self.bucket])
    }

    pub(super) fn needs(&self) -> u64 {
        match self.action {
            Action::Lease { .. } => Self::LEASE_SHARE * self.cost.max(1),
            _ => self.cost.max(1),
        }
    }

    /// Whether settling it brings the stored bucket up to date under its limit.
    pub(super) fn advances(&self) -> bool {
        !matches!(
            self.action,
            Action::Inherit | Action::Reset | Action::Release { spent: 0, .. }
        )
    }
}

impl Outcome {
    pub fn fits(&self) -> bool {
        self.wait == Wait::None
    }

    /// The bucket as the charge left it, but for its leases.
    pub fn bucket(&self) -> Bucket {
        Bucket {
            locked_until: self.locked_until,
            granted: self.granted,
            ..self.usage.into()
        }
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
