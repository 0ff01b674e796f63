//! The interface of every store: what it is asked, and what it answers.

use std::time::Instant;

use futures_util::future::BoxFuture;

use crate::engine::bucket::{Charge, FailurePolicy, Outcome};

/// Holds buckets, or wraps another store to add to what that one does.
pub trait Store: Send + Sync + 'static {
    /// Settles one call, and returns one answer for each charge, in the same order.
    ///
    /// It returns by `deadline`, with [`Answer::Late`] for any charge that is still on its way.
    /// A sharded store may settle each partition's charges on their own, so the caller must give
    /// back what one partition took for a call that another denied.
    fn charge(
        &self,
        charges: &[Charge],
        access: Access,
        deadline: Option<Instant>,
    ) -> impl Future<Output = Vec<Answer>> + Send;
}

/// Whether a call may change its buckets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Write,
    /// Reports what would happen, and stores nothing.
    DryRun,
}

/// What came of one charge.
pub enum Answer {
    /// The bucket decided.
    Counted(Outcome),
    /// A lease or a remembered denial decided the charge, with no round trip. There is no outcome
    /// if another of the call's charges denied it.
    Local(Option<Outcome>),
    /// Redis gave no answer, so the failure policy decided. There is an outcome if memory settled
    /// the charge.
    Degraded(FailurePolicy, Option<Outcome>),
    /// The charge was not applied. There is an outcome if Redis read the bucket and only refused to
    /// write it; its `usage` is then the bucket as it stands.
    NotStored(Option<Outcome>),
    /// The connection broke, and the charge may or may not have been applied.
    Lost,
    /// There was no answer by the deadline, but there will be one.
    Late(BoxFuture<'static, Answer>),
}

impl Answer {
    /// The outcome that the store read from the bucket, whether or not it then stored the charge.
    pub(super) fn outcome(&self) -> Option<Outcome> {
        match self {
            Self::Counted(outcome) | Self::NotStored(Some(outcome)) => Some(*outcome),
            _ => None,
        }
    }

    /// Whether the charge lets its call go ahead, once the failure policy has been applied.
    pub(super) fn passes(&self) -> bool {
        match self {
            Self::Degraded(FailurePolicy::Deny | FailurePolicy::Error, _) => false,
            Self::Counted(outcome)
            | Self::Local(Some(outcome))
            | Self::Degraded(_, Some(outcome)) => outcome.fits(),
            _ => true,
        }
    }

    /// The outcome, if the answer is exact.
    pub fn counted(&self) -> Option<Outcome> {
        match self {
            Self::Counted(outcome) => Some(*outcome),
            _ => None,
        }
    }
}
