//! A fake Redis, which answers as a test tells it to and records what it is sent.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use redis::{RedisError, RedisResult, Value};
use tokio::time::{Instant, sleep};

use crate::engine::bucket::{Charge, Outcome, settle};
use crate::store::interface::Access;
use crate::store::redis::batch::Settled;
use crate::store::redis::connection::{Connection, Connector};

/// What goes wrong with one batch.
pub enum Fault {
    /// Redis replies with this error.
    Error(&'static str),
    /// The script reads the buckets, and its first write gets this error.
    WriteRefused(&'static str),
    ConnectionReset,
}

/// Times are in milliseconds since the start.
#[derive(Default)]
pub struct Script {
    /// How long each batch takes.
    pub delay: Duration,
    /// Connecting and probing fail.
    pub is_down: bool,
    /// One for each of the next batches.
    pub faults: VecDeque<Fault>,
    /// The cost of each call's first charge, batch by batch.
    pub batches: Vec<Vec<u64>>,
    pub connected_at: Vec<u128>,
    pub probed_at: Vec<u128>,
    pub sharding_tests: usize,
    pub discards: usize,
}

#[derive(Clone)]
pub struct ScriptedRedis {
    script: Arc<Mutex<Script>>,
    started: Instant,
}

impl ScriptedRedis {
    pub fn new() -> Self {
        Self {
            script: Arc::default(),
            started: Instant::now(),
        }
    }

    pub fn script(&self) -> MutexGuard<'_, Script> {
        self.script.lock()
    }

    pub fn now(&self) -> u128 {
        self.started.elapsed().as_millis()
    }

    fn fail_if_down(&self) -> RedisResult<()> {
        match self.script().is_down {
            true => Err(std::io::Error::from(std::io::ErrorKind::ConnectionRefused).into()),
            false => Ok(()),
        }
    }
}

impl Connector for ScriptedRedis {
    type Connection = Self;

    async fn connect(&self) -> RedisResult<Self> {
        self.script().connected_at.push(self.now());
        self.fail_if_down().map(|()| self.clone())
    }
}

impl Connection for ScriptedRedis {
    async fn settle(&self, calls: Vec<&[Charge]>, _: Access) -> RedisResult<Settled> {
        let (delay, fault) = {
            let mut script = self.script();
            script
                .batches
                .push(calls.iter().map(|call| call[0].cost).collect());
            (script.delay, script.faults.pop_front())
        };
        sleep(delay).await;
        let refusal = match fault {
            None => None,
            Some(Fault::WriteRefused(text)) => Some(server_error(text)),
            Some(Fault::Error(text)) => return Err(server_error(text)),
            Some(Fault::ConnectionReset) => {
                return Err(std::io::Error::from(std::io::ErrorKind::ConnectionReset).into());
            }
        };
        let outcomes = calls
            .iter()
            .map(|call| call.iter().map(echo).collect())
            .collect();
        Ok(Settled { outcomes, refusal })
    }

    async fn heartbeat(&self) -> RedisResult<()> {
        self.script().probed_at.push(self.now());
        self.fail_if_down()
    }

    async fn test_sharding(&self) -> RedisResult<()> {
        self.script().sharding_tests += 1;
        Ok(())
    }

    async fn follow_sentinel(&self) -> Infallible {
        std::future::pending().await
    }

    fn discard(&self) {
        self.script().discards += 1;
    }
}

/// Reports the charge's cost as `remaining`, so that a test can tell whose outcome it has got.
fn echo(charge: &Charge) -> Outcome {
    Outcome {
        remaining: charge.cost,
        ..settle(
            &[Charge::refill(charge.bucket)],
            &[0],
            &mut [Default::default()],
            0,
        )[0]
    }
}

fn server_error(text: &str) -> RedisError {
    let reply = redis::parse_redis_value(format!("-{text}\r\n").as_bytes());
    reply.and_then(Value::extract_error).unwrap_err()
}
