//! Makes the very large calls of all workers take turns at Redis.
//!
//! A call is one script, and Redis does nothing else meanwhile. A few calls of thousands of charges,
//! sent together, would run it past `--redis-timeout` and open the breaker for everyone. Here they
//! wait outside the queues, so a small call is behind one of them at most.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

/// A call with more charges than this is large.
pub(super) const USUAL_CHARGES: usize = 128;
/// The charges of large calls that may be in flight. A call with more goes alone.
const IN_FLIGHT: u32 = 2048;
/// The charges that may wait for a turn, which bounds their memory.
const WAITING: usize = 131_072;
/// A single call with more could reach the usual timeout by itself.
const MAX_CHARGES: u32 = 32_768;

pub(super) struct LargeCalls {
    in_flight: Arc<Semaphore>,
    waiting: Semaphore,
}

/// A call's turn, which lasts until Redis has answered all its parts or timed out, even if its caller has gone.
pub(super) type Turn = Arc<OwnedSemaphorePermit>;

impl Default for LargeCalls {
    fn default() -> Self {
        Self {
            in_flight: Semaphore::new(IN_FLIGHT as usize).into(),
            waiting: Semaphore::new(WAITING),
        }
    }
}

impl LargeCalls {
    /// `None` if the call must get its failure policy.
    pub async fn turn(&self, charges: usize, deadline: Instant) -> Option<Turn> {
        let wait = async {
            let charges = u32::try_from(charges).ok().filter(|&n| n <= MAX_CHARGES)?;
            let _waiting = self.waiting.try_acquire_many(charges).ok()?;
            let turn = self
                .in_flight
                .clone()
                .acquire_many_owned(charges.min(IN_FLIGHT));
            timeout_at(deadline, turn).await.ok()?.ok()
        };
        let turn = wait.await.map(Arc::new);
        if turn.is_none() {
            metrics::counter!("rategate_overload_total", "bound" => "redis_queue").increment(1);
        }
        turn
    }
}
