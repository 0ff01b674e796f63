//! The calls that wait for Redis, and how they are cut into batches.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until};

use super::large_calls::Turn;
use super::settings::RedisSettings;
use super::window::{BATCHES_IN_FLIGHT, MAX_BATCH_CHARGES, NextBatch};
use crate::engine::bucket::{Charge, Outcome};
use crate::store::interface::Access;

/// The most calls in a batch, unless the queue is long.
const USUAL_BATCH: usize = 32;
/// A backlog that has lasted this long is no passing stall.
const PATIENCE: Duration = Duration::from_millis(20);
/// Calls that may wait in one batcher.
pub(super) const QUEUE: usize = 16_384;

/// What became of a call. If the channel closes without a reply, the call may or may not have been
/// stored.
pub(super) enum Reply {
    Stored(Vec<Outcome>),
    /// With the outcomes, if Redis read the buckets and only refused to write them.
    NotStored(Vec<Outcome>),
}

pub(super) struct QueuedCall {
    pub charges: Vec<Charge>,
    pub access: Access,
    /// Set if this is a large call, or a part of one.
    pub turn: Option<Turn>,
    /// After this time the failure policy has decided the call, so it is sent only if it has a
    /// charge that is unconditional, such as an overdraft.
    deadline: Instant,
    /// A third of the way to its deadline.
    stale_at: Instant,
    reply: oneshot::Sender<Reply>,
}

impl QueuedCall {
    pub fn answer(self, reply: Reply) {
        // The caller may have gone.
        let _ = self.reply.send(reply);
    }

    pub fn refuse(self) {
        self.answer(Reply::NotStored(Vec::new()));
    }
}

/// The end of the queue at which calls are added.
pub(super) struct Submitter(mpsc::Sender<QueuedCall>);

impl Submitter {
    pub fn submit(
        &self,
        charges: Vec<Charge>,
        access: Access,
        deadline: Instant,
        now: Instant,
        turn: Option<Turn>,
    ) -> oneshot::Receiver<Reply> {
        let (reply, answer) = oneshot::channel();
        let call = QueuedCall {
            charges,
            access,
            turn,
            deadline,
            stale_at: now + (deadline - now) / 3,
            reply,
        };
        if let Err(full) = self.0.try_send(call) {
            metrics::counter!("rategate_overload_total", "bound" => "redis_queue").increment(1);
            full.into_inner().refuse();
        }
        answer
    }
}

pub(super) struct Queue {
    calls: mpsc::Receiver<QueuedCall>,
    /// The call that did not fit the previous batch.
    next: Option<QueuedCall>,
    /// Since when every batch has left calls waiting.
    backlog_since: Option<Instant>,
    settings: Arc<RedisSettings>,
    tag: usize,
}

impl Queue {
    pub fn new(settings: Arc<RedisSettings>, tag: usize) -> (Submitter, Self) {
        let (sender, calls) = mpsc::channel(QUEUE);
        let queue = Self {
            calls,
            next: None,
            backlog_since: None,
            settings,
            tag,
        };
        (Submitter(sender), queue)
    }

    /// Safe to cancel.
    pub async fn next_batch(&mut self, when: NextBatch) -> Option<Vec<QueuedCall>> {
        let shares = match when {
            NextBatch::Now => BATCHES_IN_FLIGHT,
            NextBatch::Paced(at) => {
                // A timer would round even a time that has passed up to the next millisecond.
                if Instant::now() < at {
                    sleep_until(at).await;
                }
                1
            }
            NextBatch::AfterAReply => std::future::pending().await,
        };
        loop {
            if self.next.is_none() {
                self.next = Some(self.calls.recv().await?);
            }
            let batch = self.take_waiting(shares);
            if !batch.is_empty() {
                return Some(batch);
            }
        }
    }

    fn take_waiting(&mut self, shares: usize) -> Vec<QueuedCall> {
        // A long queue is shared among the batches in flight: 100
        // waiting calls give a batch of 32, and 800 give one of 800 / 8 = 100.
        let waiting = self.calls.len() + 1;
        let size = waiting.min(USUAL_BATCH.max(waiting / shares));
        let (mut batch, mut charges) = (Vec::<QueuedCall>::with_capacity(size), 0);
        let (now, is_sharded) = (Instant::now(), self.settings.sharding.is_sharded());
        let is_overloaded = self
            .backlog_since
            .is_some_and(|since| now - since > PATIENCE);
        while batch.len() < size
            && let Some(mut call) = self.next.take().or_else(|| self.calls.try_recv().ok())
        {
            // The caller has gone, so only charges that apply whatever the decision are sent.
            if call.reply.is_closed() {
                Charge::keep_unconditional(&mut call.charges);
            }
            // If Redis cannot keep up, sending the oldest calls would make every answer late. Those
            // get their failure policy early, and Redis's time goes to calls that it can still answer.
            let latest = if is_overloaded {
                call.stale_at
            } else {
                call.deadline
            };
            let has_expired = latest < now && !call.charges.iter().any(Charge::is_unconditional);
            // A call that was queued before the address turned out to be sharded may hold other
            // hash tags' buckets, which a proxy would store on the wrong server.
            let is_misplaced = is_sharded
                && call
                    .charges
                    .iter()
                    .any(|c| c.bucket.partition() != self.tag);
            if has_expired || is_misplaced {
                call.refuse();
                continue;
            }
            charges += call.charges.len();
            let fits =
                |first: &QueuedCall| first.access == call.access && charges <= MAX_BATCH_CHARGES;
            if !batch.first().is_none_or(fits) {
                self.next = Some(call);
                break;
            }
            if !call.charges.is_empty() {
                batch.push(call);
            }
        }
        let has_backlog = self.next.is_some() || !self.calls.is_empty();
        self.backlog_since = has_backlog.then(|| self.backlog_since.unwrap_or(now));
        batch
    }

    /// Fails every call until `work` is done. Gives `None` once the store has been dropped.
    pub async fn refuse_until<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        if let Some(call) = self.next.take() {
            call.refuse();
        }
        let refuse_all = async {
            while let Some(call) = self.calls.recv().await {
                call.refuse();
            }
        };
        tokio::select! {
            biased;
            done = work => Some(done),
            () = refuse_all => None,
        }
    }
}
