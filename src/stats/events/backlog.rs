//! The replica's events that are not written yet, and when each is due.
//!
//! A bucket's first event is due at once. Its repeats are folded for a pause that doubles while they
//! keep coming, so a flood of a day makes one row a minute.

use std::time::{Duration, Instant};

use futures_util::future::join_all;

use super::event::Event;
use super::near_limit::{Candidate, MarkStore};
use super::table::{Group, Key, Table};
use super::worker::Worker;

const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_mins(1);
/// These three are in kilobytes, and an ordinary event counts as one.
const CAPACITY: usize = 32_768;
const MOST_UNCLAIMED: usize = 8_192;
const BATCH: usize = 2_048;
/// Few enough that Redis's other callers do not wait long.
const CLAIMS_AT_ONCE: usize = 128;

pub(super) struct Backlog {
    folds: Table<Fold>,
    unclaimed: Table<Candidate>,
    /// Since it was last taken.
    pub dropped: u64,
}

struct Fold {
    /// `None` if nothing has come since the last one was written.
    event: Option<Box<Event>>,
    due: Instant,
    next_pause: Duration,
}

impl Backlog {
    pub fn new() -> Self {
        Self {
            folds: Table::new(CAPACITY),
            unclaimed: Table::new(MOST_UNCLAIMED),
            dropped: 0,
        }
    }

    pub fn collect(&mut self, worker: &Worker, now: Instant) {
        let mut seen = worker.seen.lock();
        let (denials, candidates) = (seen.denials.take(), seen.candidates.take());
        self.dropped += std::mem::take(&mut seen.dropped);
        drop(seen);
        for (key, event) in denials {
            let has_count = self
                .folds
                .get_mut(&key)
                .is_some_and(|fold| fold.event.is_some());
            match has_count || self.folds.fits(&key, event.weight) {
                true => self.fold(key, event, now),
                false => self.dropped += event.count,
            }
        }
        for (key, candidate) in candidates {
            match self.unclaimed.fits(&key, candidate.event.weight) {
                true => self.keep_unclaimed(key, candidate),
                false => self.dropped += 1,
            }
        }
    }

    /// Makes events of the candidates whose marks this replica gets. While Redis is away they wait.
    /// So they do while there is no room, since a mark that is taken for nothing loses its event.
    pub async fn claim(&mut self, store: &impl MarkStore, now: Instant) {
        let expired = self
            .unclaimed
            .extract(|_, candidate| candidate.mark.expires <= now);
        self.dropped += expired.len() as u64;
        let folds = &self.folds;
        let mut ready = self
            .unclaimed
            .extract(|key, _| folds.has_room(certain(key.group)));
        let mut unanswered = Vec::new();
        while !ready.is_empty() && unanswered.is_empty() {
            let some = ready.split_off(ready.len().saturating_sub(CLAIMS_AT_ONCE));
            let claims = some
                .iter()
                .map(|(_, candidate)| candidate.mark.claim(store));
            let answers = join_all(claims.collect::<Vec<_>>()).await;
            for ((key, candidate), answer) in some.into_iter().zip(answers) {
                match answer {
                    Some(true) => {
                        let (group, subject) = (certain(key.group), candidate.mark.bucket.0);
                        self.fold(Key { group, subject }, candidate.event, now);
                    }
                    Some(false) => {}
                    None => unanswered.push((key, candidate)),
                }
            }
        }
        for (key, candidate) in ready.into_iter().chain(unanswered) {
            self.keep_unclaimed(key, candidate);
        }
    }

    /// A batch of the events that are due, the oldest first.
    pub fn take_due(&mut self, now: Instant) -> Vec<Event> {
        self.take(|due| due <= now, now)
    }

    /// The same, whether they are due or not.
    pub fn take_any(&mut self) -> Vec<Event> {
        self.take(|_| true, Instant::now())
    }

    fn take(&mut self, is_due: impl Fn(Instant) -> bool, now: Instant) -> Vec<Event> {
        let (mut batch, mut weight) = (Vec::new(), 0);
        self.folds.extract(|_, fold| {
            let is_due = is_due(fold.due);
            let has_ended = is_due && fold.event.is_none();
            if let Some(event) = fold.event.take_if(|_| is_due && weight < BATCH) {
                fold.due = now + fold.next_pause;
                fold.next_pause = LONGEST_PAUSE.min(2 * fold.next_pause);
                weight += event.weight;
                batch.push(*event);
            }
            has_ended
        });
        batch.sort_unstable_by_key(|event| event.first_at);
        batch
    }

    fn keep_unclaimed(&mut self, key: Key, candidate: Candidate) {
        let weight = candidate.event.weight;
        self.unclaimed.insert(key, candidate, weight);
    }

    fn fold(&mut self, key: Key, event: Event, now: Instant) {
        let (due, next_pause) = match self.folds.get_mut(&key) {
            Some(Fold {
                event: Some(held), ..
            }) => return held.add_repeats(&event),
            Some(fold) => (fold.due, fold.next_pause),
            None => (now, FIRST_PAUSE),
        };
        let (weight, event) = (event.weight, Some(event.into()));
        self.folds.insert(
            key,
            Fold {
                event,
                due,
                next_pause,
            },
            weight,
        );
    }
}

fn certain(group: Group) -> Group {
    Group {
        is_doubtful: false,
        ..group
    }
}
