//! Decides a call for which the remote store did not give a full answer.

use crate::engine::bucket::{Action, Charge, FailurePolicy, Outcome, Role, admits};
use crate::store::interface::{Access, Answer};
use crate::store::memory::MemoryStore;

/// How a charge was decided here, which the remote store must end up agreeing with.
#[derive(Clone, Copy)]
pub(super) struct Decided {
    /// The call as a whole was admitted. A lease that did not arrive in time counts as denied.
    pub admitted: bool,
    /// The charge changed its bucket in memory.
    pub applied_locally: bool,
}

/// Returns, for each charge, the caller's answer and how it was decided. `remote` holds the remote
/// store's answers.
pub(super) fn apply_policy(
    charges: &[Charge],
    remote: &[Answer],
    memory: &MemoryStore,
    access: Access,
) -> Vec<(Answer, Decided)> {
    let known = charges.iter().zip(remote);
    let mut states: Vec<_> = known
        .map(|(charge, remote)| ChargeState {
            charge,
            remote,
            local: None,
        })
        .collect();

    // The outcomes that did arrive may be enough to deny the call, whatever the policy.
    let denied = !is_admitted(&states, |state| state.remote.outcome());

    // The strictest policy wins, among the charges that lack an answer and could deny the call.
    let policy = states
        .iter()
        .filter(|state| state.exact(denied).is_none() && state.charge.role != Role::Shadow)
        .map(|state| state.charge.on_failure)
        .max();

    let for_memory = states
        .iter_mut()
        .filter(|state| state.goes_to_memory(policy, denied));
    settle_in_memory(for_memory.collect(), memory, access);

    let admitted = match policy {
        Some(FailurePolicy::Error) => false,
        // A charge without an answer is denied, but one quota with room is enough for a call.
        Some(FailurePolicy::Deny) => admits(states.iter().map(|state| {
            let fits = state.exact(denied).is_some_and(|outcome| outcome.fits());
            (state.charge.role, fits)
        })),
        Some(FailurePolicy::Local) => is_admitted(&states, |state| state.best_outcome(denied)),
        Some(FailurePolicy::Allow) | None => !denied,
    };
    let result = |state: &ChargeState| {
        let is_lease = matches!(state.charge.action, Action::Lease { .. });
        let decided = Decided {
            admitted: admitted && !(is_lease && state.remote.counted().is_none()),
            applied_locally: state.applied_locally(),
        };
        (state.answer(policy, denied), decided)
    };
    states.iter().map(result).collect()
}

/// What is known of one charge. In its methods, `denied` says that the remote store's outcomes
/// already deny the call, and `policy` is the failure policy of the whole call.
struct ChargeState<'a> {
    charge: &'a Charge,
    remote: &'a Answer,
    /// The outcome in memory, if the charge was settled there.
    local: Option<Outcome>,
}

impl ChargeState<'_> {
    /// The remote store's outcome, if it can be reported as it is.
    fn exact(&self, denied: bool) -> Option<Outcome> {
        match *self.remote {
            Answer::Counted(outcome) => Some(outcome),
            // A denial and a cost of 0 need no write, so they are exact even if writes are refused.
            Answer::NotStored(outcome)
                if denied || self.charge.cost == 0 && self.charge.hold.is_none() =>
            {
                outcome
            }
            _ => None,
        }
    }

    fn best_outcome(&self, denied: bool) -> Option<Outcome> {
        self.exact(denied).or(self.local).or(self.remote.outcome())
    }

    fn goes_to_memory(&self, policy: Option<FailurePolicy>, denied: bool) -> bool {
        let only_remote = matches!(
            self.charge.action,
            Action::Lease { .. } | Action::Release { .. } | Action::Grant { .. }
        );
        if only_remote || self.remote.counted().is_some() {
            return false;
        }
        match policy {
            Some(FailurePolicy::Local) if !denied => true,
            // The caller gets an error and will try again, so keeping anything would count it twice.
            Some(FailurePolicy::Error) if !denied => false,
            // Overdrafts and refunds apply whatever the decision. Memory keeps them until they
            // can be sent.
            _ => self.charge.is_unconditional(),
        }
    }

    fn applied_locally(&self) -> bool {
        self.local
            .is_some_and(|outcome| self.charge.is_unconditional() || outcome.undo.is_some())
    }

    fn answer(&self, policy: Option<FailurePolicy>, denied: bool) -> Answer {
        if let Some(outcome) = self.exact(denied) {
            return Answer::Counted(outcome);
        }
        match policy {
            Some(FailurePolicy::Local) => Answer::Degraded(FailurePolicy::Local, self.local),
            Some(policy) => Answer::Degraded(policy, None),
            // Only shadow charges lack an answer, so the decision is not degraded.
            None => Answer::NotStored(None),
        }
    }
}

/// Settles these charges as one call, so that memory takes all of them or none.
fn settle_in_memory(states: Vec<&mut ChargeState>, memory: &MemoryStore, access: Access) {
    let charges: Vec<Charge> = states.iter().map(|state| *state.charge).collect();
    for (state, outcome) in states.into_iter().zip(memory.settle(&charges, access)) {
        state.local = Some(outcome);
    }
}

/// A charge whose outcome is not known denies nothing.
fn is_admitted(states: &[ChargeState], outcome: impl Fn(&ChargeState) -> Option<Outcome>) -> bool {
    let fits = |state| outcome(state).is_none_or(|outcome| outcome.fits());
    admits(states.iter().map(|state| (state.charge.role, fits(state))))
}
