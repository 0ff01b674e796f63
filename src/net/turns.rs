//! Has a thread's connections take turns at bringing calls, a few dozen calls in each round.
//!
//! Without turns, all that has arrived would be read before any call ran, and every stage of every
//! call would wait behind that whole backlog. With them the backlog stays in bytes, where it is cheap
//! to shed. Calls move in small groups, which stay in the CPU's cache, and one group is in Redis
//! while the next is being read.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::deadline::Micros;

const CALLS_A_ROUND: usize = 32;
/// Where calls are so costly that a round would take longer than this, rounds and turns get fewer.
const ROUND_NANOS: u64 = 1_000_000;

#[derive(Clone)]
pub struct Turns(Arc<Mutex<Rounds>>);

#[repr(align(128))]
struct Rounds {
    /// How many more calls this round takes. It is 0 while any connection waits.
    room: usize,
    waiting: VecDeque<Arc<Place>>,
    /// The task that starts the next round, unless it is scheduled already.
    starter: Option<Waker>,
    /// When the round began and how many calls it was given, if connections had waited for it.
    busy_round: Option<(Instant, usize)>,
    /// What a call has lately taken while the thread was busy.
    nanos_a_call: u64,
}

/// One connection's place in the queue. Waking it asks for a turn, so as the socket's waker it queues
/// the connection without running its task.
pub(super) struct Place {
    turns: Turns,
    opened: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// When it asked for the turn that it has or waits for.
    asked_at: Option<Micros>,
    has_turn: bool,
    /// The calls of its latest turn, which is the best guess at those of the next.
    calls: usize,
    /// The most that its turn may bring.
    allowance: usize,
    task: Option<Waker>,
}

impl Turns {
    /// Starts a task on the current runtime, which must have one thread. That runs tasks in the order
    /// in which they are woken, so a round begins once the connections of the last one have run.
    pub fn start() -> Self {
        let rounds = Arc::new(Mutex::new(Rounds {
            room: CALLS_A_ROUND,
            waiting: VecDeque::new(),
            starter: None,
            busy_round: None,
            nanos_a_call: ROUND_NANOS / CALLS_A_ROUND as u64,
        }));
        let turns = Self(rounds.clone());
        tokio::spawn(poll_fn(move |context| -> Poll<()> {
            rounds.lock().start_next(context.waker());
            Poll::Pending
        }));
        turns
    }

    /// A new connection, which has asked for its first turn.
    pub(super) fn join(&self) -> Arc<Place> {
        let place = Arc::new(Place {
            turns: self.clone(),
            opened: Instant::now(),
            state: Mutex::default(),
        });
        place.wake_by_ref();
        place
    }
}

impl Rounds {
    fn start_next(&mut self, starter: &Waker) {
        let now = Instant::now();
        if let Some((began, calls)) = self.busy_round.take() {
            // A stall of the process must not pass for costly calls.
            let took = ((now - began).as_nanos() as u64 / calls as u64).min(4 * self.nanos_a_call);
            self.nanos_a_call = (15 * self.nanos_a_call + took).div_ceil(16).max(1_000);
        }
        let (size, mut calls) = (self.size(), 0);
        while let Some(place) = self.waiting.pop_front_if(|_| calls < size) {
            calls += place.state.lock().grant(size);
        }
        self.room = size.saturating_sub(calls);
        if calls == 0 {
            self.starter = Some(starter.clone());
        } else {
            self.busy_round = Some((now, calls));
            starter.wake_by_ref();
        }
    }

    fn size(&self) -> usize {
        ((ROUND_NANOS / self.nanos_a_call) as usize).clamp(2, CALLS_A_ROUND)
    }
}

impl State {
    /// Returns the calls that the turn is likely to bring.
    fn grant(&mut self, round_size: usize) -> usize {
        (self.has_turn, self.allowance) = (true, round_size);
        self.task.as_ref().inspect(|task| task.wake_by_ref());
        self.calls.clamp(1, round_size)
    }
}

impl Place {
    /// The time since the connection opened.
    pub fn now(&self) -> Micros {
        self.opened.elapsed().as_micros() as Micros
    }

    /// Takes the connection's turn, and says when that was asked for and how many calls it may bring. A turn needs no returning, so a
    /// connection that closes or stalls holds up no other.
    pub fn poll_turn(&self, context: &Context) -> Poll<(Micros, usize)> {
        let state = &mut *self.state.lock();
        if std::mem::take(&mut state.has_turn) {
            return Poll::Ready((state.asked_at.take().unwrap_or_default(), state.allowance));
        }
        match &mut state.task {
            Some(task) => task.clone_from(context.waker()),
            None => state.task = Some(context.waker().clone()),
        }
        Poll::Pending
    }

    /// Ends a turn that brought `calls`. If `has_more`, the connection goes to the back of the queue.
    pub fn end_turn(self: &Arc<Self>, calls: usize, has_more: bool) {
        self.state.lock().calls = calls;
        if has_more {
            self.ask(false);
        }
    }

    fn ask(self: &Arc<Self>, may_join_this_round: bool) {
        let rounds = &mut *self.turns.0.lock();
        let state = &mut *self.state.lock();
        if state.asked_at.is_some() {
            return;
        }
        state.asked_at = Some(self.now());
        if may_join_this_round && rounds.room > 0 {
            rounds.room = rounds.room.saturating_sub(state.grant(rounds.size()));
        } else {
            rounds.room = 0;
            rounds.waiting.push_back(self.clone());
        }
        if let Some(starter) = rounds.starter.take_if(|_| rounds.room == 0) {
            starter.wake();
        }
    }
}

impl Wake for Place {
    fn wake(self: Arc<Self>) {
        self.ask(true);
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.ask(true);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn costly_calls_get_shorter_turns() {
        let place = Turns::start().join();
        let connection = tokio::spawn(async move {
            let mut allowance = 0;
            for _ in 0..200 {
                (_, allowance) = poll_fn(|context| place.poll_turn(context)).await;
                // The clock moves as soon as this is polled, before the task yields.
                let work =
                    tokio::time::advance(std::time::Duration::from_micros(200) * allowance as u32);
                futures_util::FutureExt::now_or_never(work);
                place.end_turn(allowance, true);
            }
            allowance
        });
        let allowance = connection.await.unwrap();
        assert!((4..=5).contains(&allowance), "{allowance}");
    }

    #[tokio::test]
    async fn busy_connections_alternate_and_those_that_leave_hold_up_nobody() {
        let (turns, order) = (Turns::start(), Arc::new(Mutex::new(Vec::new())));
        (0..3 * CALLS_A_ROUND).for_each(|_| drop(turns.join()));
        let connection = |number| {
            let (place, order) = (turns.join(), order.clone());
            tokio::spawn(async move {
                for _ in 0..3 {
                    poll_fn(|context| place.poll_turn(context)).await;
                    order.lock().push(number);
                    place.end_turn(24, true);
                }
            })
        };
        futures_util::future::join_all((0..10).map(connection)).await;
        assert_eq!(*order.lock(), Vec::from_iter((0..30).map(|turn| turn % 10)));
    }
}
