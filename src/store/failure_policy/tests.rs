//! The failure policy over a scripted store, on paused time.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::FutureExt;
use parking_lot::Mutex;

use super::*;
use crate::engine::bucket::FailurePolicy::{Allow, Deny, Error, Local};
use crate::engine::bucket::{Algorithm, BucketId, Limit, Period, Role};
use crate::store::clock::Clock;

const LATE_BY: Duration = Duration::from_secs(1);

/// What goes wrong with one call to the remote store.
#[derive(Clone, Copy)]
enum Fault {
    NotStored,
    /// The buckets are read, but not written.
    OutOfMemory,
    /// The first charge is applied, and the others are on a shard that is down.
    OtherShardDown,
    /// The charges are applied, and the reply never comes.
    Lost,
    /// The charges are applied, and the reply comes after [`LATE_BY`].
    Late,
    /// It turns out after [`LATE_BY`] that the charges were never sent.
    LateAndNotStored,
}

struct Remote {
    buckets: MemoryStore,
    /// One for each of the next calls.
    faults: Mutex<VecDeque<Fault>>,
    /// The action and cost of each charge, call by call.
    calls: Mutex<Vec<Vec<(Action, u64)>>>,
}

impl Store for Remote {
    async fn charge(&self, charges: &[Charge], access: Access, _: Option<Instant>) -> Vec<Answer> {
        if charges.is_empty() {
            return Vec::new();
        }
        self.calls
            .lock()
            .push(charges.iter().map(|c| (c.action, c.cost)).collect());
        let fault = self.faults.lock().pop_front();
        tokio::task::yield_now().await;
        if let Some(Fault::OtherShardDown) = fault {
            let first = Answer::Counted(self.buckets.settle(&charges[..1], access)[0]);
            let others = charges[1..].iter().map(|_| Answer::NotStored(None));
            return [first].into_iter().chain(others).collect();
        }
        let access = match fault {
            None | Some(Fault::Lost | Fault::Late) => access,
            Some(_) => Access::DryRun,
        };
        let late = |answer| Answer::Late(sleep(LATE_BY).map(|()| answer).boxed());
        let answer = |(charge, outcome): (&Charge, Outcome)| match fault {
            None => Answer::Counted(outcome),
            Some(Fault::NotStored | Fault::OtherShardDown) => Answer::NotStored(None),
            Some(Fault::OutOfMemory) => {
                let usage = look(&self.buckets, charge).usage;
                Answer::NotStored(Some(Outcome {
                    usage,
                    undo: None,
                    ..outcome
                }))
            }
            Some(Fault::Lost) => Answer::Lost,
            Some(Fault::Late) => late(Answer::Counted(outcome)),
            Some(Fault::LateAndNotStored) => late(Answer::NotStored(None)),
        };
        charges
            .iter()
            .zip(self.buckets.settle(charges, access))
            .map(answer)
            .collect()
    }
}

fn look(buckets: &MemoryStore, charge: &Charge) -> Outcome {
    buckets.settle(&[Charge { cost: 0, ..*charge }], Access::DryRun)[0]
}

/// From a bucket of 10 tokens, which refills in a second if a test moves the buckets' clock.
fn take(cost: u64, on_failure: FailurePolicy) -> Charge {
    Charge {
        bucket: BucketId(1),
        limit: Limit::new(Algorithm::TokenBucket, 10, Period::SECOND, None).unwrap(),
        cost,
        action: Action::Take,
        role: Role::Enforce,
        on_failure,
        ..Charge::refill(BucketId(1))
    }
}

/// The store, and the buckets' clock.
struct Fixture(FailurePolicyStore<Remote>, Arc<AtomicU64>);

impl Fixture {
    fn new() -> Self {
        let now = Arc::new(AtomicU64::new(1));
        let memory = || MemoryStore::new(100, Clock::Manual(now.clone()));
        let remote = Remote {
            buckets: memory(),
            faults: Mutex::default(),
            calls: Mutex::default(),
        };
        Self(FailurePolicyStore::start(remote, memory().into()), now)
    }

    fn remote(&self) -> &Remote {
        &self.0.0.remote
    }

    fn fail(&self, faults: &[Fault]) {
        self.remote().faults.lock().extend(faults);
    }

    async fn call(&self, charges: &[Charge]) -> Vec<Answer> {
        self.0.charge(charges, Access::Write, None).await
    }

    async fn apply(&self, charge: Charge) -> Answer {
        self.call(&[charge]).await.remove(0)
    }

    fn sent(&self) -> Vec<Vec<(Action, u64)>> {
        self.remote().calls.lock().clone()
    }

    /// The tokens in use in the remote store, once all background work is done.
    async fn used_in_the_end(&self) -> u64 {
        sleep(Duration::from_secs(60)).await;
        look(&self.remote().buckets, &take(0, Local)).usage.used
    }
}

fn local(answer: Answer) -> Outcome {
    match answer {
        Answer::Degraded(Local, Some(outcome)) => outcome,
        _ => panic!("memory did not decide"),
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_goes_on_from_the_usage_last_seen() {
    let store = Fixture::new();
    assert!(store.apply(take(7, Local)).await.counted().is_some());
    store.fail(&[Fault::NotStored; 2]);
    assert_eq!(local(store.apply(take(2, Local)).await).remaining, 1);
    assert!(!local(store.apply(take(2, Local)).await).fits());
    assert_eq!(store.used_in_the_end().await, 9);
}

#[tokio::test(start_paused = true)]
async fn what_is_pending_goes_ahead_of_the_next_call_and_is_sent_once() {
    let store = Fixture::new();
    store.fail(&[Fault::NotStored]);
    store.apply(take(3, Local)).await;
    let next = store.apply(take(1, Local)).await;
    assert_eq!(next.counted().unwrap().remaining, 6);
    assert_eq!(store.used_in_the_end().await, 4);
    assert_eq!(
        store.sent()[1..],
        [[(Action::Record, 3), (Action::Take, 1)]]
    );
}

#[tokio::test(start_paused = true)]
async fn without_a_next_call_what_is_pending_is_tried_until_it_is_stored() {
    let store = Fixture::new();
    store.fail(&[Fault::NotStored; 3]);
    store.apply(take(3, Local)).await;
    assert_eq!(store.used_in_the_end().await, 3);
    assert_eq!(store.sent()[1..], [[(Action::Record, 3)]; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_pending_charge_whose_reply_is_late_or_lost_is_not_sent_again() {
    for fault in [Fault::Late, Fault::Lost] {
        let store = Fixture::new();
        store.fail(&[Fault::NotStored, fault]);
        store.apply(take(3, Local)).await;
        assert_eq!(store.used_in_the_end().await, 3);
        assert_eq!(store.sent().len(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_late_charge_of_an_admitted_call_counts_once_whether_or_not_it_lands() {
    for fault in [Fault::Late, Fault::LateAndNotStored] {
        let store = Fixture::new();
        store.fail(&[fault]);
        assert!(local(store.apply(take(3, Local)).await).fits());
        assert_eq!(store.used_in_the_end().await, 3);
    }
}

#[tokio::test(start_paused = true)]
async fn a_late_charge_is_given_back_unless_its_call_was_admitted() {
    for (policy, used) in [(Allow, 3), (Deny, 0), (Error, 0)] {
        let store = Fixture::new();
        store.fail(&[Fault::Late]);
        let answer = store.apply(take(3, policy)).await;
        assert!(matches!(answer, Answer::Degraded(applied, None) if applied == policy));
        assert_eq!(store.used_in_the_end().await, used, "{policy:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_give_back_is_tried_again_only_while_it_is_not_stored_and_not_for_ever() {
    for (faults, tries, used) in [
        (&[Fault::NotStored, Fault::LateAndNotStored][..], 3, 0),
        (&[Fault::Lost], 1, 0),
        (&[Fault::NotStored; 100], GIVE_BACK_TRIES, 3),
    ] {
        let store = Fixture::new();
        store.fail(&[Fault::Late]);
        store.fail(faults);
        store.apply(take(3, Deny)).await;
        assert_eq!(store.used_in_the_end().await, used);
        assert_eq!(store.sent().len(), 1 + tries);
    }
}

#[tokio::test(start_paused = true)]
async fn a_lost_charge_is_neither_sent_again_nor_given_back() {
    for policy in [Allow, Local, Error, Deny] {
        let store = Fixture::new();
        store.fail(&[Fault::Lost]);
        store.apply(take(3, policy)).await;
        assert_eq!(store.used_in_the_end().await, 3);
        assert_eq!(store.sent().len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn an_overdraft_is_added_afterwards_unless_the_caller_got_an_error() {
    for (policy, used) in [(Allow, 3), (Local, 3), (Deny, 3), (Error, 0)] {
        let store = Fixture::new();
        store.fail(&[Fault::NotStored]);
        store
            .apply(Charge {
                action: Action::Overdraw,
                ..take(3, policy)
            })
            .await;
        assert_eq!(store.used_in_the_end().await, used, "{policy:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_strictest_policy_decides_and_a_shadow_rule_has_none() {
    let store = Fixture::new();
    store.fail(&[Fault::NotStored; 2]);
    let shadow = Charge {
        role: Role::Shadow,
        ..take(1, Deny)
    };
    let other = Charge {
        bucket: BucketId(2),
        ..take(1, Error)
    };
    let third = Charge {
        bucket: BucketId(3),
        ..take(1, Allow)
    };
    let answers = store.call(&[shadow, other, third]).await;
    assert!(matches!(
        answers[..],
        [
            Answer::Degraded(Error, None),
            Answer::Degraded(Error, None),
            Answer::Degraded(Error, None)
        ]
    ));
    assert!(matches!(store.apply(shadow).await, Answer::NotStored(None)));
}

#[tokio::test(start_paused = true)]
async fn a_denial_and_a_look_are_exact_where_only_writes_are_refused() {
    let store = Fixture::new();
    store.apply(take(8, Allow)).await;
    store.fail(&[Fault::OutOfMemory; 3]);
    assert!(!store.apply(take(3, Allow)).await.counted().unwrap().fits());
    assert_eq!(
        store
            .apply(take(0, Allow))
            .await
            .counted()
            .unwrap()
            .remaining,
        2
    );
    assert!(matches!(
        store.apply(take(1, Allow)).await,
        Answer::Degraded(Allow, None)
    ));
}

#[tokio::test(start_paused = true)]
async fn a_dry_run_in_an_outage_leaves_nothing_pending() {
    let store = Fixture::new();
    store.fail(&[Fault::NotStored]);
    let mut answers = store
        .0
        .charge(&[take(3, Local)], Access::DryRun, None)
        .await;
    assert_eq!(local(answers.remove(0)).remaining, 7);
    assert_eq!(store.used_in_the_end().await, 0);
}

#[tokio::test(start_paused = true)]
async fn late_replies_do_not_erase_what_was_admitted_since() {
    let (store, mut admitted) = (Fixture::new(), 0);
    store.fail(&[Fault::Late; 10_000]);
    for _ in 0..1000 {
        admitted += u32::from(local(store.apply(take(1, Local)).await).fits());
        store.1.fetch_add(10_000, Ordering::Relaxed);
        sleep(Duration::from_millis(10)).await;
    }
    // A burst of 10, and 10 a second for ten seconds.
    assert!((95..=110).contains(&admitted), "{admitted}");
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_hangs_up_does_not_lose_what_is_pending() {
    let store = Fixture::new();
    store.fail(&[Fault::NotStored; 2]);
    store.apply(take(6, Local)).await;
    assert!(store.apply(take(0, Local)).now_or_never().is_none());
    assert_eq!(store.used_in_the_end().await, 6);
}

#[tokio::test(start_paused = true)]
async fn under_deny_a_quota_with_room_admits_the_call_and_keeps_its_charge() {
    for (role, used) in [(Role::Quota, 3), (Role::Enforce, 0)] {
        let store = Fixture::new();
        let reached = Charge {
            role,
            ..take(3, Deny)
        };
        let away = Charge {
            bucket: BucketId(2),
            ..reached
        };
        store.fail(&[Fault::OtherShardDown]);
        store.call(&[reached, away]).await;
        assert_eq!(store.used_in_the_end().await, used, "{role:?}");
    }
}
