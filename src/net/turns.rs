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

#[derive(Clone)]
pub struct Turns(Arc<Mutex<Rounds>>);

#[repr(align(128))]
struct Rounds {
    /// How many more calls this round takes. It is 0 while any connection waits.
    room: usize,
    waiting: VecDeque<Arc<Place>>,
    /// The task that starts the next round, unless it is scheduled already.
    starter: Option<Waker>,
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
        self.room = CALLS_A_ROUND;
        while let Some(place) = self.waiting.pop_front_if(|_| self.room > 0) {
            self.room = self.room.saturating_sub(place.state.lock().grant());
        }
        match self.room {
            0 => starter.wake_by_ref(),
            _ => self.starter = Some(starter.clone()),
        }
    }
}

impl State {
    fn grant(&mut self) -> usize {
        self.has_turn = true;
        self.task.as_ref().inspect(|task| task.wake_by_ref());
        self.calls.max(1)
    }
}

impl Place {
    /// The time since the connection opened.
    pub fn now(&self) -> Micros {
        self.opened.elapsed().as_micros() as Micros
    }

    /// Takes the connection's turn, and says when that was asked for. A turn needs no returning, so a
    /// connection that closes or stalls holds up no other.
    pub fn poll_turn(&self, context: &Context) -> Poll<Micros> {
        let state = &mut *self.state.lock();
        if std::mem::take(&mut state.has_turn) {
            return Poll::Ready(state.asked_at.take().unwrap_or_default());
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
            rounds.room = rounds.room.saturating_sub(state.grant());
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
