//! Leases: a replica takes a busy bucket's tokens from the remote store ahead of its calls, and
//! decides from them with no round trip. Every token is taken before it is spent, so no number of
//! replicas and no crash can pass the limit.

mod demand;
mod lessee;
mod table;

use std::sync::Arc;
use std::time::Instant;

use smallvec::SmallVec;
use tokio::time::{Instant as Moment, sleep_until};

use self::lessee::{Lessee, Renewal, Reserved};
pub use self::table::Leases;
use super::interface::{Access, Answer, Store};
use crate::engine::bucket::{Action, Algorithm, Charge, LeaseLength, Role, admits};

/// Wraps a remote store that has a failure policy. One per worker; the workers share the leases.
pub struct LeaseStore<S>(Arc<Inner<S>>);

struct Inner<S> {
    remote: S,
    leases: Arc<Leases>,
}

/// The tokens that one call has taken from leases, by the place of their charge. Dropping it spends
/// them unless the call was denied. A caller who hangs up pays, as it does for charges already sent.
struct Reservations<'a> {
    leases: &'a Leases,
    charges: &'a [Charge],
    reserved: SmallVec<Option<Reserved>, 2>,
    admitted: bool,
}

impl<S: Store> LeaseStore<S> {
    pub fn new(remote: S, leases: Arc<Leases>) -> Self {
        Self(Arc::new(Inner { remote, leases }))
    }
}

impl<S: Store> Store for LeaseStore<S> {
    async fn charge(
        &self,
        charges: &[Charge],
        access: Access,
        deadline: Option<Instant>,
    ) -> Vec<Answer> {
        if access == Access::DryRun || charges.iter().all(|c| c.lease == LeaseLength::OFF) {
            return self.0.remote.charge(charges, access, deadline).await;
        }
        // Boxed, so that the usual call's future stays small.
        let from_remote = match self.0.reserve(charges) {
            reservations if reservations.reserved.iter().all(Option::is_some) => {
                return reservations.into_answers(Vec::new(), true);
            }
            reservations => Box::pin(self.0.charge_the_rest(reservations, deadline)),
        };
        from_remote.await
    }
}

impl<S: Store> Inner<S> {
    fn reserve<'a>(self: &'a Arc<Self>, charges: &'a [Charge]) -> Reservations<'a> {
        let now = Moment::now();
        let reserve = |at: usize| {
            let charge = is_leased(charges, at).then_some(&charges[at])?;
            let (reserved, renewal) = self.leases.with_new(charge, now, |lessee| {
                let reserved = lessee.reserve(charge, now)?;
                Some((reserved, lessee.start_renewal(charge, now)))
            })??;
            self.renew(renewal, charge);
            Some(reserved)
        };
        Reservations {
            leases: &self.leases,
            charges,
            reserved: (0..charges.len()).map(reserve).collect(),
            admitted: true,
        }
    }

    /// Sends the charges that no lease covers to the remote store.
    async fn charge_the_rest(
        self: &Arc<Self>,
        reservations: Reservations<'_>,
        deadline: Option<Instant>,
    ) -> Vec<Answer> {
        let (charges, now) = (reservations.charges, Moment::now());
        let rest = || (0..charges.len()).filter(|&at| reservations.reserved[at].is_none());
        // What this replica holds of those buckets goes first, so that it cannot deny the call.
        let mut sent = Vec::new();
        for at in rest().filter(|&at| charges[at].lease != LeaseLength::OFF) {
            let keep = if is_leased(charges, at) { 0 } else { u64::MAX };
            let release = |lessee: &mut Lessee| lessee.release(&charges[at], keep, now);
            sent.extend(
                self.leases
                    .with(charges[at].bucket, release)
                    .into_iter()
                    .flatten(),
            );
        }
        let releases = sent.len();
        sent.extend(rest().map(|at| charges[at]));
        let mut answers = self.remote.charge(&sent, Access::Write, deadline).await;
        answers.drain(..releases);

        let now = Moment::now();
        for (at, answer) in rest().zip(&answers) {
            let (charge, is_leased) = (&charges[at], is_leased(charges, at));
            let renewal = self
                .leases
                .with(charge.bucket, |lessee| match answer.counted() {
                    Some(outcome) => {
                        lessee.saw(outcome, now);
                        is_leased.then(|| lessee.start_renewal(charge, now))?
                    }
                    None => is_leased.then(|| lessee.start_renewal_unseen(now))?,
                });
            self.renew(renewal.flatten(), charge);
        }
        let admitted = admits(
            rest()
                .zip(&answers)
                .map(|(at, a)| (charges[at].role, a.passes())),
        );
        reservations.into_answers(answers, admitted)
    }

    fn renew(self: &Arc<Self>, renewal: Option<Renewal>, charge: &Charge) {
        if let Some(renewal) = renewal {
            self.leases.spawn(self.clone().run_lease(renewal, *charge));
        }
    }

    /// The life of one lease. Only a call starts one, since only a call knows the current limit.
    async fn run_lease(self: Arc<Self>, renewal: Renewal, charge: Charge) {
        let (leases, bucket) = (&self.leases, charge.bucket);
        if renewal == Renewal::Soon {
            sleep_until(leases.next_tick(Moment::now())).await;
        }
        let asked_at = Moment::now();
        let Some(request) = leases.with(bucket, |lessee| lessee.request(&charge, asked_at)) else {
            return;
        };
        let answer = self
            .remote
            .charge(&request, Access::Write, None)
            .await
            .pop();
        let asked = request
            .last()
            .zip(answer.and_then(|answer| answer.counted()));
        let granted = leases.with(bucket, |lessee| lessee.receive(asked, asked_at));
        let Some(expires) = granted.flatten() else {
            return;
        };

        leases.sleep_until(leases.next_tick(expires)).await;
        let unused = leases.with(bucket, |lessee| {
            lessee.expire(&charge, expires, Moment::now())
        });
        if let Some(unused) = unused.filter(|unused| !unused.is_empty()) {
            let _turn = leases.returning.acquire().await;
            self.remote.charge(&unused, Access::Write, None).await;
        }
    }
}

impl Reservations<'_> {
    /// `remote` has the answers to the charges that have no reservation.
    fn into_answers(mut self, remote: Vec<Answer>, admitted: bool) -> Vec<Answer> {
        self.admitted = admitted;
        let mut remote = remote.into_iter();
        let answer = |(reserved, charge): (&Option<Reserved>, &Charge)| match *reserved {
            Some(Reserved { mut outcome, .. }) => {
                outcome.remaining += if admitted { 0 } else { charge.cost };
                Answer::Local(Some(outcome))
            }
            None => remote.next().unwrap_or(Answer::Lost),
        };
        self.reserved.iter().zip(self.charges).map(answer).collect()
    }
}

impl Drop for Reservations<'_> {
    fn drop(&mut self) {
        for (reserved, charge) in self.reserved.iter().zip(self.charges) {
            if let Some(reserved) = reserved {
                let finish =
                    |lessee: &mut Lessee| lessee.finish(reserved, charge.cost, self.admitted);
                self.leases.with(charge.bucket, finish);
            }
        }
    }
}

/// Whether a lease may pay for this charge. A look and an overdraft need the true balance, a quota
/// is judged together with the call's other quotas, and an inherited usage has to be read each time.
/// Holds, slots, waits and lockouts are kept in the store.
fn is_leased(charges: &[Charge], at: usize) -> bool {
    let charge = &charges[at];
    let inherits = charges[..at]
        .last()
        .is_some_and(|c| c.action == Action::Inherit);
    charge.lease != LeaseLength::OFF
        && (charge.action == Action::Take && charge.cost > 0 && !charge.limit.overdraft())
        && charge.role != Role::Quota
        && (charge.hold, charge.max_wait, charge.lockout) == (None, 0, 0)
        && charge.limit.algorithm() != Algorithm::Concurrency
        && !inherits
}
