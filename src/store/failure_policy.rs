//! The failure policy: what a call gets when the remote store (Redis) gives no answer, and how that
//! store's counts are corrected afterwards.
//!
//! Under `local`, memory keeps a copy of every usage that the remote store reports, so that an
//! outage goes on from the usage last seen. What memory then admits is *pending*: it is added to
//! the remote store ahead of the bucket's next call, or else in the background. A charge that lands
//! there for a call that was denied is given back, and a settlement is sent until it lands.

mod decide;

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Notify, Semaphore};
use tokio::time::{sleep, timeout};

use self::decide::{Decided, apply_policy};
use super::interface::{Access, Answer, Store};
use super::memory::MemoryStore;
use crate::engine::bucket::{Action, Algorithm, Charge, FailurePolicy, Hold, Outcome};

const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// A late reply can arrive while the breaker is still open, and its give-back is then refused. So a
/// give-back is tried for five seconds: 50 times, 100 ms apart.
const GIVE_BACK_TRIES: usize = 50;
const SETTLE_PAUSE: Duration = Duration::from_millis(500);
/// Settlements that may wait for the remote store. The holds of any further ones expire.
const WAITING_SETTLEMENTS: usize = 16_384;
/// Pending charges that the background sends at a time.
const PENDING_BATCH: usize = 256;

/// Wraps a store that can fail, and applies each rule's failure policy when it does. One per worker.
pub struct FailurePolicyStore<S>(Arc<Inner<S>>);

struct Inner<S> {
    remote: S,
    memory: Arc<MemoryStore>,
    has_pending: Notify,
    waiting_settlements: Arc<Semaphore>,
}

impl<S: Store> FailurePolicyStore<S> {
    /// `memory` keeps a copy of `remote`'s buckets, and decides under `local` while `remote` fails.
    /// Starts a task on the current runtime.
    pub fn start(remote: S, memory: Arc<MemoryStore>) -> Self {
        let inner = Arc::new(Inner {
            remote,
            memory,
            has_pending: Notify::new(),
            waiting_settlements: Semaphore::new(WAITING_SETTLEMENTS).into(),
        });
        tokio::spawn(inner.clone().keep_sending_pending());
        Self(inner)
    }
}

impl<S: Store> Store for FailurePolicyStore<S> {
    /// No answer is `Late` or `Lost`: the failure policy decides in their place.
    fn charge(
        &self,
        charges: &[Charge],
        access: Access,
        deadline: Option<Instant>,
    ) -> impl Future<Output = Vec<Answer>> + Send {
        self.0.charge(charges, access, deadline)
    }
}

impl<S: Store> Inner<S> {
    async fn charge(
        self: &Arc<Self>,
        charges: &[Charge],
        access: Access,
        deadline: Option<Instant>,
    ) -> Vec<Answer> {
        let pending = match access {
            Access::Write => self.memory.take_pending_of(charges),
            Access::DryRun => Vec::new(),
        };
        let answers = match pending.is_empty() {
            true => self.remote.charge(charges, access, deadline).await,
            false => self.charge_after(pending, charges, deadline).await,
        };
        if access == Access::Write {
            for (charge, answer) in charges.iter().zip(&answers) {
                // A hold that was opened during an outage is in memory too.
                if is_settlement(charge) && answer.counted().is_some() && self.memory.has_held() {
                    self.memory.settle(&[*charge], access);
                }
                match answer {
                    Answer::Counted(outcome) if is_copied(charge) => {
                        self.memory.follow(charge, outcome.bucket())
                    }
                    _ => self.follow_upwards(charge, answer),
                }
            }
        }

        // In the usual case every charge was counted, and either all fitted or nothing was taken.
        // Then no policy applies, and there is nothing to give back.
        let all = |holds: fn(&Outcome) -> bool| {
            answers
                .iter()
                .all(|answer| matches!(answer, Answer::Counted(outcome) if holds(outcome)))
        };
        if all(Outcome::fits) || all(|outcome| outcome.undo.is_none()) {
            return answers;
        }

        let decisions = apply_policy(charges, &answers, &self.memory, access);
        if access == Access::Write {
            for ((&charge, remote), &(_, decided)) in charges.iter().zip(answers).zip(&decisions) {
                self.reconcile(charge, remote, decided);
            }
        }
        decisions.into_iter().map(|(answer, _)| answer).collect()
    }

    /// Sends `pending` and `charges` as one call, and returns the answers to `charges`. It runs as a
    /// task, because a caller that hangs up must not take the pending charges with it.
    async fn charge_after(
        self: &Arc<Self>,
        pending: Vec<Charge>,
        charges: &[Charge],
        deadline: Option<Instant>,
    ) -> Vec<Answer> {
        let (store, sent) = (self.clone(), [&pending, charges].concat());
        let answers = tokio::spawn(async move {
            let mut answers = store.remote.charge(&sent, Access::Write, deadline).await;
            store.reconcile_pending(&pending, answers.drain(..pending.len()));
            answers
        });
        let lost = |_| charges.iter().map(|_| Answer::Lost).collect();
        answers.await.unwrap_or_else(lost)
    }

    /// Makes the remote store agree with what the caller was told, once it is known what that store
    /// did with the charge. A lost charge may have landed, so it is never sent again.
    fn reconcile(self: &Arc<Self>, charge: Charge, answer: Answer, decided: Decided) {
        let is_missing = match answer {
            Answer::NotStored(_) | Answer::Lost if is_settlement(&charge) => {
                self.keep_settling(charge);
                false
            }
            Answer::Counted(Outcome {
                undo: Some(action), ..
            }) if !decided.admitted => {
                tokio::spawn(self.clone().give_back(Charge { action, ..charge }));
                false
            }
            // The remote store denied the call, so it lacks whatever memory took.
            Answer::Counted(outcome) => {
                charge.action == Action::Take && outcome.undo.is_none() && outcome.hold.is_none()
            }
            Answer::NotStored(_) => true,
            Answer::Late(answer) => {
                let store = self.clone();
                tokio::spawn(async move {
                    let answer = answer.await;
                    store.follow_upwards(&charge, &answer);
                    store.reconcile(charge, answer, decided);
                });
                false
            }
            Answer::Lost | Answer::Local(_) | Answer::Degraded(..) => false,
        };
        if is_missing && decided.applied_locally {
            self.memory.add_pending(&charge);
            self.has_pending.notify_one();
        }
    }

    fn reconcile_pending(
        self: &Arc<Self>,
        pending: &[Charge],
        answers: impl IntoIterator<Item = Answer>,
    ) {
        let decided = Decided {
            admitted: true,
            applied_locally: true,
        };
        for (&charge, answer) in pending.iter().zip(answers) {
            self.follow_upwards(&charge, &answer);
            self.reconcile(charge, answer, decided);
        }
    }

    /// Copies a usage to memory only if it is higher than memory's. One that arrived late, or from
    /// a store that refuses writes, may lack what memory has admitted, and would let memory spend
    /// the same tokens again.
    fn follow_upwards(&self, charge: &Charge, answer: &Answer) {
        if let (true, Some(outcome)) = (is_copied(charge), answer.outcome()) {
            self.memory.follow_upwards(charge, outcome.bucket());
        }
    }

    async fn give_back(self: Arc<Self>, charge: Charge) {
        for _ in 0..GIVE_BACK_TRIES {
            let answer = match self
                .remote
                .charge(&[charge], Access::Write, None)
                .await
                .pop()
            {
                Some(Answer::Late(late)) => late.await,
                Some(answer) => answer,
                None => return,
            };
            if !matches!(answer, Answer::NotStored(_)) {
                return;
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    /// A repeat changes nothing, so even a settlement that may have landed is sent again.
    fn keep_settling(self: &Arc<Self>, charge: Charge) {
        let Ok(place) = self.waiting_settlements.clone().try_acquire_owned() else {
            return metrics::counter!("rategate_overload_total", "bound" => "settlements")
                .increment(1);
        };
        let store = self.clone();
        tokio::spawn(timeout(Hold::LIFETIME, async move {
            let _place = place;
            loop {
                sleep(SETTLE_PAUSE).await;
                let answers = store.remote.charge(&[charge], Access::Write, None).await;
                if answers.iter().all(|answer| answer.counted().is_some()) {
                    break;
                }
            }
        }));
    }

    /// Sends pending charges in the background. Otherwise a bucket that gets no further call on
    /// this replica would never have its usage added, and other replicas would not see it.
    async fn keep_sending_pending(self: Arc<Self>) {
        let mut next_shard = 0;
        loop {
            self.has_pending.notified().await;
            sleep(RETRY_PAUSE).await;
            loop {
                let pending = self
                    .memory
                    .take_some_pending(&mut next_shard, PENDING_BATCH);
                let answers = self.remote.charge(&pending, Access::Write, None).await;
                let any_stored = answers.iter().any(|answer| answer.counted().is_some());
                self.reconcile_pending(&pending, answers);
                if !any_stored {
                    break;
                }
            }
            if self.memory.has_pending() {
                self.has_pending.notify_one();
            }
        }
    }
}

/// Whether memory keeps a copy of the charge's bucket, for use in an outage. It has no use for
/// slots, whose holds it would not know.
fn is_copied(charge: &Charge) -> bool {
    charge.on_failure == FailurePolicy::Local
        && charge.action != Action::Inherit
        && charge.limit.algorithm() != Algorithm::Concurrency
}

fn is_settlement(charge: &Charge) -> bool {
    matches!(charge.action, Action::Settle { .. })
}

#[cfg(test)]
mod tests;
