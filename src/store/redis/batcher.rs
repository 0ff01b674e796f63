//! The task that takes calls from a queue and sends them to Redis in batches, and the circuit
//! breaker that refuses them while the connection is down.
//!
//! Nothing waits for a batch to fill: a lone call takes one round trip, and under load calls gather
//! while earlier batches are in flight.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::stream::{FuturesUnordered, StreamExt};
use redis::RedisResult;
use tokio::sync::oneshot;
use tokio::time::{
    Instant, MissedTickBehavior, interval_at, sleep, sleep_until, timeout, timeout_at,
};

use super::connection::{Connection, Connector, HEARTBEAT};
use super::health::Health;
use super::large_calls::Turn;
use super::queue::{Queue, Reply, Submitter};
use super::round_trip::RoundTrip;
use super::sender::{Sender, Work};
use super::settings::RedisSettings;
use super::window::Window;
use crate::engine::bucket::Charge;
use crate::store::interface::{Access, Answer};

const RECONNECT_PAUSE: Duration = Duration::from_millis(100);
/// How often a busy batcher repeats the sharding test, because a proxy can gain a shard while we
/// are connected.
const SHARDING_TEST: Duration = Duration::from_secs(5);
/// A caller that leaves Redis less time than this would miss a healthy one too, so its late answer
/// says nothing of Redis's health.
const SHORTEST_FAIR_WAIT: Duration = Duration::from_millis(1);

/// Sends the calls of one hash tag or, on a single server, all calls. Dropping it ends its task.
pub(super) struct Batcher {
    queue: Submitter,
    settings: Arc<RedisSettings>,
    round_trip: Arc<RoundTrip>,
}

impl Batcher {
    pub fn start(settings: Arc<RedisSettings>, connector: impl Connector, tag: usize) -> Self {
        let (submitter, queue) = Queue::new(settings.clone(), tag);
        let round_trip = Arc::<RoundTrip>::default();
        tokio::spawn(run(queue, settings.clone(), round_trip.clone(), connector));
        Self {
            queue: submitter,
            settings,
            round_trip,
        }
    }

    /// Queues a call, and waits for its answers until `deadline`. After that they are
    /// [`Answer::Late`]. They are so at once if Redis is too far away for that deadline, since the
    /// wait would only use up the caller's margin.
    pub async fn charge(
        &self,
        charges: Vec<Charge>,
        access: Access,
        deadline: Instant,
        turn: Option<Turn>,
    ) -> Vec<Answer> {
        let places = 0..charges.len();
        let now = Instant::now();
        let had_time = deadline >= now + SHORTEST_FAIR_WAIT;
        let mut reply = self.queue.submit(charges, access, deadline, now, turn);
        let in_time = match self.round_trip.rules_out(deadline, now) {
            true => (&mut reply).now_or_never(),
            false => timeout_at(deadline, &mut reply).await.ok(),
        };
        if had_time && !matches!(in_time, Some(Ok(Reply::Stored(_)))) {
            self.settings.health.missed_a_call();
        }
        match in_time {
            Some(reply) => places.map(|place| answer_at(place, &reply)).collect(),
            None => {
                let reply = reply.map(Arc::new).shared();
                let late = |place| reply.clone().map(move |reply| answer_at(place, &reply));
                places
                    .map(|place| Answer::Late(late(place).boxed()))
                    .collect()
            }
        }
    }
}

fn answer_at(place: usize, reply: &Result<Reply, oneshot::error::RecvError>) -> Answer {
    match reply {
        Ok(Reply::Stored(outcomes)) => outcomes
            .get(place)
            .map_or(Answer::Lost, |&outcome| Answer::Counted(outcome)),
        Ok(Reply::NotStored(outcomes)) => Answer::NotStored(outcomes.get(place).copied()),
        Err(_) => Answer::Lost,
    }
}

/// The batcher's task, and its circuit breaker. While the connection works, batches are sent. When
/// it fails, the breaker opens: calls are refused at once until a new connection is ready.
async fn run(
    mut queue: Queue,
    settings: Arc<RedisSettings>,
    round_trip: Arc<RoundTrip>,
    connector: impl Connector,
) {
    let health = &settings.health;
    // The breaker starts closed, so that calls which come at start wait for the first connection.
    let first = timeout(settings.timeout, connector.connect()).await;
    let mut connection = first.ok().and_then(Result::ok);
    loop {
        // A server that passes the probe and fails every script must not be asked in a tight loop.
        let next_try = Instant::now() + RECONNECT_PAUSE;
        if let Some(connection) = connection {
            let connection = Arc::new(connection);
            let Err(error) = serve(&mut queue, &connection, &settings, &round_trip).await else {
                return;
            };
            health.failed(&error);
            connection.discard();
            round_trip.forget();
        }
        health.breaker_opened();
        connection = queue
            .refuse_until(reconnect(&connector, health, next_try))
            .await;
        if connection.is_none() {
            // The store has been dropped.
            return;
        }
        health.breaker_closed();
    }
}

async fn reconnect<C: Connector>(
    connector: &C,
    health: &Health,
    first_try: Instant,
) -> C::Connection {
    sleep_until(first_try).await;
    loop {
        match connector.connect().await {
            Ok(connection) => return connection,
            Err(error) => health.failed(&error),
        }
        sleep(RECONNECT_PAUSE).await;
    }
}

/// Returns the error that broke the connection, or `Ok` once the store has been dropped.
async fn serve(
    queue: &mut Queue,
    connection: &Arc<impl Connection>,
    settings: &Arc<RedisSettings>,
    round_trip: &Arc<RoundTrip>,
) -> RedisResult<()> {
    let sender = Arc::new(Sender::new(
        connection.clone(),
        settings.clone(),
        round_trip.clone(),
    ));
    let send = |window: &mut Window, work: Work| {
        let charges = work.charges();
        window.sent(charges);
        sender
            .clone()
            .send(work)
            .map(move |sent| sent.map(|()| charges))
    };
    let (mut in_flight, mut window) = (FuturesUnordered::new(), Window::new());
    let mut tested_at = Instant::now();
    let mut follow_sentinel = pin!(connection.follow_sentinel());
    let mut heartbeat = interval_at(Instant::now() + HEARTBEAT, HEARTBEAT);
    heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            biased;
            Some(sent) = in_flight.next() => match sent {
                Ok(charges) => window.answered(charges),
                Err(error) => {
                    // The other batches may still get their replies, so they are left to finish.
                    tokio::spawn(in_flight.count());
                    return Err(error);
                }
            },
            batch = queue.next_batch(window.next_batch(round_trip.shortest())) => match batch {
                Some(batch) => {
                    in_flight.push(send(&mut window, Work::Batch(batch)));
                    if tested_at.elapsed() > SHARDING_TEST {
                        tested_at = Instant::now();
                        in_flight.push(send(&mut window, Work::ShardingTest));
                    }
                }
                None => return Ok(()),
            },
            _ = heartbeat.tick(), if in_flight.is_empty() => {
                in_flight.push(send(&mut window, Work::Heartbeat));
            }
            never = &mut follow_sentinel => match never {},
        }
    }
}

#[cfg(test)]
mod scripted;
#[cfg(test)]
mod tests;
