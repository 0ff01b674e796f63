//! Remembered denials: a flood on a spent bucket is denied from memory.
//!
//! What is remembered is the bucket's usage, on which each call is then tried at the time that the
//! remote clock can have reached. So no call is denied past its advised wait, whatever its cost.
//! When that usage is out of date, one call fetches it again and the others wait for it, which
//! makes the remote store's work the same at any rate of calls.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant as Moment, timeout_at};

use super::clock::Clock;
use super::interface::{Access, Answer, Store};
use crate::engine::bucket::{Action, Bucket, BucketId, Charge, Micros, Outcome, Role, settle};

/// How long a usage is remembered, and the interval over which denials are counted.
const MEMORY: Duration = Duration::from_millis(20);
/// This many denials in one interval, which is 400 a second, make a flood.
const FLOOD: u32 = 8;

/// Wraps a remote store. One per worker.
pub struct DenialCache<S> {
    remote: S,
    /// A remembered usage ages in real time, which a clock that tests set does not follow.
    is_on: bool,
    state: Mutex<State>,
}

struct State {
    /// Of the interval that began at `counted_since`.
    denials: HashMap<BucketId, u32>,
    counted_since: Moment,
    floods: HashMap<BucketId, Flood>,
}

struct Flood {
    bucket: Bucket,
    /// The remote time of `bucket`, and a local time that is no later if one is known.
    read_at: Micros,
    asked_at: Option<Moment>,
    /// Whether the bucket was still spent when `bucket` arrived. One that gains a token in every
    /// round trip never is, and waiting for its usage would only add a second trip.
    is_worth_waiting_for: bool,
    /// It is open while a call is fetching the usage.
    refresh: Option<watch::Receiver<()>>,
}

enum Lookup {
    Denied(Vec<Answer>),
    /// Another call is fetching the usage, until this channel closes.
    Wait(watch::Receiver<()>),
    /// Other calls wait for this one, until it drops this channel.
    Refresh {
        _open: watch::Sender<()>,
    },
    Ask,
}

impl<S: Store> DenialCache<S> {
    pub fn new(remote: S, clock: &Clock) -> Self {
        let state = State {
            denials: HashMap::default(),
            counted_since: Moment::now(),
            floods: HashMap::default(),
        };
        let state = state.into();
        let is_on = clock.manual().is_none();
        Self {
            remote,
            is_on,
            state,
        }
    }

    /// Also gives the time, but the clock is read only during a flood.
    fn look_up(&self, charges: &[Charge]) -> (Lookup, Option<Moment>) {
        let state = &mut *self.state.lock();
        let now = (!state.floods.is_empty()).then(Moment::now);
        (
            now.map_or(Lookup::Ask, |now| state.look_up(charges, now)),
            now,
        )
    }
}

impl<S: Store> Store for DenialCache<S> {
    async fn charge(
        &self,
        charges: &[Charge],
        access: Access,
        deadline: Option<Instant>,
    ) -> Vec<Answer> {
        if access == Access::DryRun || !self.is_on {
            return self.remote.charge(charges, access, deadline).await;
        }
        let (mut lookup, mut asked_at) = self.look_up(charges);
        if let Lookup::Wait(refresh) = &mut lookup {
            let latest = deadline.map_or_else(|| Moment::now() + MEMORY, Moment::from_std);
            // Boxed, so that the usual call's future stays small.
            let _ = Box::pin(timeout_at(latest, refresh.changed())).await;
            (lookup, asked_at) = self.look_up(charges);
        }
        if let Lookup::Denied(answers) = lookup {
            return answers;
        }
        let answers = self.remote.charge(charges, access, deadline).await;
        if asked_at.is_none() && answers.iter().all(Answer::passes) {
            return answers;
        }
        let state = &mut *self.state.lock();
        for (charge, answer) in charges.iter().zip(&answers) {
            state.learn(charge, answer, asked_at);
        }
        // The calls that waited for this one go on when `lookup` is dropped.
        answers
    }
}

impl State {
    fn look_up(&mut self, charges: &[Charge], now: Moment) -> Lookup {
        self.end_interval_if_due(now);
        // Refunds and overdrafts must reach the store even if the call is denied.
        if charges.iter().any(Charge::is_unconditional) {
            return Lookup::Ask;
        }
        let flooded = || charges.iter().filter(|charge| can_deny(charge));
        let denial = |charge: &Charge| self.floods.get(&charge.bucket)?.denial(charge, now);
        if flooded().any(|charge| denial(charge).is_some()) {
            let outcomes = charges.iter().map(|charge| Answer::Local(denial(charge)));
            let answers: Vec<_> = outcomes.collect();
            for (charge, _) in charges.iter().zip(&answers).filter(|(_, a)| !a.passes()) {
                *self.denials.entry(charge.bucket).or_default() += 1;
            }
            return Lookup::Denied(answers);
        }
        for charge in flooded() {
            let Some(flood) = self.floods.get_mut(&charge.bucket) else {
                continue;
            };
            match &flood.refresh {
                _ if !flood.is_worth_waiting_for => {}
                Some(refresh) if flood.is_refreshing() => return Lookup::Wait(refresh.clone()),
                _ => {
                    let (sender, receiver) = watch::channel(());
                    flood.refresh = Some(receiver);
                    return Lookup::Refresh { _open: sender };
                }
            }
        }
        Lookup::Ask
    }

    fn learn(&mut self, charge: &Charge, answer: &Answer, asked_at: Option<Moment>) {
        let Some(outcome) = answer.counted() else {
            // Calls must not queue behind each other for a store that is not answering.
            if let Some(flood) = self.floods.get_mut(&charge.bucket) {
                flood.is_worth_waiting_for = false;
            }
            return;
        };
        let mut is_flood = false;
        if can_deny(charge) && !outcome.fits() {
            self.end_interval_if_due(Moment::now());
            let denials = self.denials.entry(charge.bucket).or_default();
            *denials += 1;
            is_flood = *denials >= FLOOD;
        }
        let known = self.floods.get_mut(&charge.bucket);
        if known
            .as_ref()
            .map_or(is_flood, |flood| flood.read_at <= outcome.now)
        {
            let mut flood = Flood {
                bucket: outcome.bucket(),
                read_at: outcome.now,
                asked_at,
                is_worth_waiting_for: false,
                refresh: known.and_then(|flood| flood.refresh.take()),
            };
            flood.is_worth_waiting_for = flood.denial(charge, Moment::now()).is_some();
            self.floods.insert(charge.bucket, flood);
        }
    }

    fn end_interval_if_due(&mut self, now: Moment) {
        let length = now - self.counted_since;
        if length >= MEMORY {
            let goes_on = |id: &_| length < 2 * MEMORY && self.denials.get(id) >= Some(&FLOOD);
            self.floods
                .retain(|id, flood| goes_on(id) || flood.is_refreshing());
            self.denials.clear();
            self.counted_since = now;
        }
    }
}

impl Flood {
    /// The charge's outcome, if the remembered usage is fresh and denies it.
    fn denial(&self, charge: &Charge, now: Moment) -> Option<Outcome> {
        let age = now - self.asked_at?;
        let remote_now = self.read_at + age.as_micros() as Micros;
        let outcome = (age < MEMORY && can_deny(charge))
            .then(|| settle(&[*charge], &[0], &mut [self.bucket.clone()], remote_now)[0]);
        // A lockout has to start in the store.
        outcome
            .filter(|outcome| !outcome.fits() && outcome.locked_until <= self.bucket.locked_until)
    }

    fn is_refreshing(&self) -> bool {
        self.refresh
            .as_ref()
            .is_some_and(|refresh| refresh.has_changed().is_ok())
    }
}

/// Whether the charge is enough to deny its call, and then leaves its bucket as it was. One with
/// a hold may be a repeat, which only the store can tell.
fn can_deny(charge: &Charge) -> bool {
    charge.role == Role::Enforce && charge.action == Action::Take && charge.hold.is_none()
}
