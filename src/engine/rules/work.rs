//! A bound on the work of matching one call.
//!
//! Work is counted in steps and never timed, so a call gets the same answer on every replica, however
//! busy. Each caller of `spend` weighs its work so that a step takes about a nanosecond.

/// About half of the 20 ms that Envoy waits. A denial that came later would let the request through.
const STEPS_A_CALL: usize = 10_000_000;
/// Lets the largest call be searched once and hashed for a few rules.
const STEPS_A_BYTE: usize = 8;

#[derive(Clone, Debug)]
pub struct WorkBudget {
    left: usize,
}

/// Matching stopped part of the way, so nothing is known of which rules apply.
#[derive(Debug, PartialEq, Eq)]
pub struct OverBudget;

impl WorkBudget {
    pub const SPENT: Self = Self { left: 0 };

    pub fn for_call(bytes: usize) -> Self {
        let left = STEPS_A_CALL + STEPS_A_BYTE * bytes;
        Self { left }
    }

    /// Runs `work` to its end. This is for the operators' tools, and for work that is paid for already.
    pub fn unbounded<T: Default>(work: impl FnOnce(&mut Self) -> Result<T, OverBudget>) -> T {
        work(&mut Self { left: usize::MAX }).unwrap_or_default()
    }

    #[inline]
    pub(in crate::engine) fn spend(&mut self, steps: usize) -> Result<(), OverBudget> {
        self.left = self.left.checked_sub(steps).ok_or(OverBudget)?;
        Ok(())
    }

    /// How many steps `work` takes.
    #[cfg(test)]
    pub fn steps_of<T>(work: impl FnOnce(&mut Self) -> Result<T, OverBudget>) -> usize {
        let mut budget = Self { left: usize::MAX };
        work(&mut budget).unwrap();
        usize::MAX - budget.left
    }
}
