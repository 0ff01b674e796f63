//! A queue of calls that can share a script, and the task that sends them in batches.
//!
//! Nothing waits for a batch to fill: a lone call takes one round trip, and under load calls
//! gather while earlier batches are in flight.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::stream::{FuturesUnordered, StreamExt};
use metrics::Histogram;
use redis::{RedisError, RedisResult, ServerErrorKind};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep, timeout};

use super::RedisSettings;
use super::link::{Link, is};
use super::nodes::{Nodes, within};
use crate::bucket::{Charge, Outcome};
use crate::store::Access;

/// Several small batches in flight keep both Redis and this thread busy.
const BATCHES_IN_FLIGHT: usize = 8;
const USUAL_BATCH: usize = 32;
/// A script blocks Redis, for about a millisecond at this size. A larger call travels alone.
const MAX_BATCH_CHARGES: usize = 512;
/// Calls that may wait in one lane.
const QUEUE: usize = 16_384;
const RECONNECT_PAUSE: Duration = Duration::from_millis(100);
/// An idle lane finds a dead connection this soon, so that the next call does not have to.
const HEARTBEAT: Duration = Duration::from_secs(1);
const MIGRATION_PAUSE: Duration = Duration::from_millis(2);

pub(super) struct Lane(mpsc::Sender<Waiting>);

struct Waiting {
    charges: Vec<Charge>,
    access: Access,
    /// Dropping this tells the caller that Redis gave no answer.
    reply: oneshot::Sender<Vec<Outcome>>,
}

impl Lane {
    pub fn start(settings: Arc<RedisSettings>, nodes: Arc<Nodes>, tag: usize) -> Self {
        let (sender, calls) = mpsc::channel(QUEUE);
        let queue = Queue { calls, next: None };
        tokio::spawn(run(queue, settings, nodes, tag));
        Self(sender)
    }

    pub fn submit(&self, charges: Vec<Charge>, access: Access) -> oneshot::Receiver<Vec<Outcome>> {
        let (reply, answer) = oneshot::channel();
        let call = Waiting {
            charges,
            access,
            reply,
        };
        if self.0.try_send(call).is_err() {
            metrics::counter!("rategate_overload_total", "bound" => "redis_queue").increment(1);
        }
        answer
    }
}

/// Serves while the link is sound. Otherwise the breaker is open: calls fail at once.
async fn run(mut queue: Queue, settings: Arc<RedisSettings>, nodes: Arc<Nodes>, tag: usize) {
    let health = &settings.health;
    let reopen = || async {
        loop {
            match Link::open(&settings, &nodes, tag).await {
                Ok(link) => return link,
                Err(error) => health.failed(&error),
            }
            sleep(RECONNECT_PAUSE).await;
        }
    };
    // The first calls may wait for the first connection.
    let first = timeout(settings.timeout, Link::open(&settings, &nodes, tag)).await;
    let mut link = first.ok().and_then(Result::ok);
    loop {
        if let Some(link) = link {
            let Err(error) = serve(&mut queue, &link, &settings).await else {
                return;
            };
            health.failed(&error);
            link.discard();
        }
        health.breaker_opened();
        link = queue.refuse_until(reopen()).await;
        if link.is_none() {
            return;
        }
        health.breaker_closed();
    }
}

/// Returns the error that broke the link, or `Ok` once the store has been dropped.
async fn serve(queue: &mut Queue, link: &Link, settings: &RedisSettings) -> RedisResult<()> {
    let sender = Sender {
        link,
        settings,
        latency: metrics::histogram!("rategate_redis_duration_seconds"),
        batch_size: metrics::histogram!("rategate_redis_batch_size"),
    };
    let mut in_flight = FuturesUnordered::new();
    let mut follow_sentinel = pin!(link.follow_sentinel());
    let mut heartbeat = interval_at(Instant::now() + HEARTBEAT, HEARTBEAT);
    heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            biased;
            Some(sent) = in_flight.next() => sent?,
            batch = queue.next_batch(), if in_flight.len() < BATCHES_IN_FLIGHT => match batch {
                Some(batch) => in_flight.push(sender.send(batch)),
                None => return Ok(()),
            },
            _ = heartbeat.tick(), if in_flight.is_empty() => {
                in_flight.push(sender.send(Vec::new()));
            }
            never = &mut follow_sentinel => match never {},
        }
    }
}

struct Queue {
    calls: mpsc::Receiver<Waiting>,
    /// The call that did not fit the previous batch.
    next: Option<Waiting>,
}

impl Queue {
    async fn next_batch(&mut self) -> Option<Vec<Waiting>> {
        loop {
            if self.next.is_none() {
                self.next = Some(self.calls.recv().await?);
            }
            let batch = self.take_waiting();
            if !batch.is_empty() {
                return Some(batch);
            }
        }
    }

    fn take_waiting(&mut self) -> Vec<Waiting> {
        // Batches grow with the queue, as when Redis is far away.
        let waiting = self.calls.len() + 1;
        let size = waiting.min(USUAL_BATCH.max(waiting / BATCHES_IN_FLIGHT));
        let (mut batch, mut charges) = (Vec::<Waiting>::with_capacity(size), 0);
        while batch.len() < size
            && let Some(mut call) = self.next.take().or_else(|| self.calls.try_recv().ok())
        {
            if call.reply.is_closed() {
                call.charges.retain(Charge::always_stands);
            }
            charges += call.charges.len();
            let fits =
                |first: &Waiting| first.access == call.access && charges <= MAX_BATCH_CHARGES;
            if !batch.first().is_none_or(fits) {
                self.next = Some(call);
                break;
            }
            if !call.charges.is_empty() {
                batch.push(call);
            }
        }
        batch
    }

    /// Fails every call until `work` is done. Gives `None` once the store has been dropped.
    async fn refuse_until<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        self.next = None;
        tokio::select! {
            biased;
            done = work => Some(done),
            () = async { while self.calls.recv().await.is_some() {} } => None,
        }
    }
}

struct Sender<'a> {
    link: &'a Link,
    settings: &'a RedisSettings,
    latency: Histogram,
    batch_size: Histogram,
}

impl Sender<'_> {
    /// Answers the batch's callers; an empty batch is a heartbeat. An error means that the link
    /// is broken. A batch that timed out may have landed, so it is never sent again.
    async fn send(&self, batch: Vec<Waiting>) -> RedisResult<()> {
        let work = async {
            match batch.is_empty() {
                true => Box::pin(self.link.probe()).await,
                false => self.answer(batch).await,
            }
        };
        match within(self.settings.timeout, work).await {
            // Such as being out of memory: Redis answers promptly, so the next batch may try.
            Err(error) if !breaks_link(&error) => {
                self.settings.health.failed(&error);
                Ok(())
            }
            sent => sent,
        }
    }

    async fn answer(&self, batch: Vec<Waiting>) -> RedisResult<()> {
        let started = Instant::now();
        let calls = batch.iter().map(|call| call.charges.as_slice()).collect();
        match self.link.settle(calls, batch[0].access).await {
            Ok(outcomes) => {
                self.latency.record(started.elapsed());
                self.batch_size.record(batch.len() as f64);
                for (call, outcomes) in batch.into_iter().zip(outcomes) {
                    let _ = call.reply.send(outcomes);
                }
                Ok(())
            }
            Err(error) if is(&error, ServerErrorKind::TryAgain) => {
                let alone = batch.into_iter().map(|call| self.answer_alone(call));
                let all = join_all(alone);
                // Giving up before the timeout keeps a slow migration from opening the breaker.
                let patience = self.settings.timeout.saturating_sub(started.elapsed()) / 2;
                let answered = timeout(patience, all).await.map_err(|_| error)?;
                answered.into_iter().collect()
            }
            Err(error) => Err(error),
        }
    }

    /// While a Cluster slot moves, a script runs only if all its keys are on one side.
    async fn answer_alone(&self, call: Waiting) -> RedisResult<()> {
        loop {
            match self.link.settle(vec![&call.charges], call.access).await {
                Err(error) if is(&error, ServerErrorKind::TryAgain) => sleep(MIGRATION_PAUSE).await,
                settled => {
                    let _ = call.reply.send(settled?.swap_remove(0));
                    return Ok(());
                }
            }
        }
    }
}

fn breaks_link(error: &RedisError) -> bool {
    // Redis 6 wraps an error from inside a script in one of its own.
    let demoted = || error.to_string().to_uppercase().contains("READONLY");
    error.code().is_none() || demoted()
}
