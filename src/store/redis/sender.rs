//! Sends one batch under `--redis-timeout`, and gives each of its calls a reply.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use metrics::Histogram;
use redis::{RedisResult, ServerErrorKind};
use tokio::time::{Instant, sleep, timeout};

use super::batch::Settled;
use super::connection::Connection;
use super::errors::{is, is_demoted, timed_out, was_not_run};
use super::large_calls::USUAL_CHARGES;
use super::queue::{QueuedCall, Reply};
use super::round_trip::RoundTrip;
use super::settings::RedisSettings;

const MIGRATION_PAUSE: Duration = Duration::from_millis(2);
/// A Redis that was frozen runs the batches that timed out once it wakes. Their replies are still
/// read for this long, so that the failure policy learns what was charged.
const LATE_REPLY_WAIT: Duration = Duration::from_secs(60);

pub(super) enum Work {
    Batch(Vec<QueuedCall>),
    Heartbeat,
    ShardingTest,
}

impl Work {
    pub fn charges(&self) -> usize {
        match self {
            Self::Batch(batch) => batch.iter().map(|call| call.charges.len()).sum(),
            Self::Heartbeat | Self::ShardingTest => 0,
        }
    }
}

pub(super) struct Sender<C> {
    connection: Arc<C>,
    settings: Arc<RedisSettings>,
    round_trip: Arc<RoundTrip>,
    latency: Histogram,
    batch_size: Histogram,
}

impl<C: Connection> Sender<C> {
    pub fn new(
        connection: Arc<C>,
        settings: Arc<RedisSettings>,
        round_trip: Arc<RoundTrip>,
    ) -> Self {
        Self {
            connection,
            settings,
            round_trip,
            latency: metrics::histogram!("rategate_redis_duration_seconds"),
            batch_size: metrics::histogram!("rategate_redis_batch_size"),
        }
    }

    /// An error means that the connection is broken. A batch that timed out may have landed, so it is
    /// never sent again.
    pub async fn send(self: Arc<Self>, mut work: Work) -> RedisResult<()> {
        // Large calls' turns end with the timeout, and not with the wait for a late reply.
        let _turns: Vec<_> = match &mut work {
            Work::Batch(batch) => batch
                .iter_mut()
                .filter_map(|call| call.turn.take())
                .collect(),
            Work::Heartbeat | Work::ShardingTest => Vec::new(),
        };
        let limit = self.settings.timeout;
        let mut work = Box::pin(async move {
            let sent = match work {
                Work::Batch(batch) => self.answer(batch).await,
                Work::Heartbeat => Box::pin(self.connection.heartbeat()).await,
                Work::ShardingTest => Box::pin(self.connection.test_sharding()).await,
            };
            match sent {
                // TRYAGAIN only says that a Cluster slot is moving, so the connection is kept. Any
                // other error may come from a server that is no longer the right one.
                Err(error) if is(&error, ServerErrorKind::TryAgain) => {
                    self.settings.health.failed(&error);
                    Ok(())
                }
                sent => sent,
            }
        });
        match timeout(limit, &mut work).await {
            Ok(sent) => sent,
            Err(_) => {
                tokio::spawn(timeout(LATE_REPLY_WAIT, work));
                Err(timed_out(limit))
            }
        }
    }

    async fn answer(&self, batch: Vec<QueuedCall>) -> RedisResult<()> {
        let started = Instant::now();
        let calls = batch.iter().map(|call| call.charges.as_slice()).collect();
        let settled = self.connection.settle(calls, batch[0].access).await;
        if settled.is_ok() {
            let now = Instant::now();
            // A large call is slow at any distance.
            if batch.iter().all(|call| call.charges.len() <= USUAL_CHARGES) {
                self.round_trip.record(now - started, now);
            }
            self.latency.record(now - started);
            self.batch_size.record(batch.len() as f64);
        }
        if !is_migrating(&settled) {
            return self.deliver(batch, settled);
        }
        // Giving up before the timeout keeps a slow migration from opening the breaker.
        let give_up = started + self.settings.timeout / 2;
        let alone = batch
            .into_iter()
            .map(|call| self.answer_alone(call, give_up));
        join_all(alone).await.into_iter().collect()
    }

    /// While a Cluster slot moves, a script runs only if all its keys are on the same node. A
    /// single call has fewer keys than a batch, so it is more likely to get through.
    async fn answer_alone(&self, call: QueuedCall, give_up: Instant) -> RedisResult<()> {
        loop {
            let settled = self
                .connection
                .settle(vec![&call.charges], call.access)
                .await;
            if !is_migrating(&settled) || Instant::now() >= give_up {
                return self.deliver(vec![call], settled);
            }
            sleep(MIGRATION_PAUSE).await;
        }
    }

    fn deliver(&self, batch: Vec<QueuedCall>, settled: RedisResult<Settled>) -> RedisResult<()> {
        let Settled { outcomes, refusal } = match settled {
            Ok(settled) => settled,
            Err(error) => {
                if was_not_run(&error) {
                    batch.into_iter().for_each(QueuedCall::refuse);
                }
                return Err(error);
            }
        };
        let reply = match refusal {
            None => Reply::Stored,
            // What a demoted primary holds may be out of date.
            Some(error) if is_demoted(&error) => {
                batch.into_iter().for_each(QueuedCall::refuse);
                return Err(error);
            }
            // Redis refused to write, for example because it is out of memory. It still answers
            // promptly and can still deny calls, so the breaker stays closed.
            Some(error) => {
                self.settings.health.failed(&error);
                Reply::NotStored
            }
        };
        for (call, outcomes) in batch.into_iter().zip(outcomes) {
            call.answer(reply(outcomes));
        }
        Ok(())
    }
}

fn is_migrating(settled: &RedisResult<Settled>) -> bool {
    settled
        .as_ref()
        .is_err_and(|error| is(error, ServerErrorKind::TryAgain))
}
