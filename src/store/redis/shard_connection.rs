//! Sends a batch to the server that holds its buckets.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures_util::FutureExt;
use futures_util::future::select_ok;
use redis::aio::MultiplexedConnection;
use redis::{Cmd, ErrorKind, RedisResult, ServerErrorKind, Value};
use tokio::time::Instant;

use super::address::{host_of, sibling};
use super::batch::{Batch, Settled};
use super::connection::{Connection, Connector, HEARTBEAT};
use super::errors::{is, within};
use super::key::{routing_key, slot_of};
use super::nodes::{CONNECT_TIMEOUT, Node, Nodes};
use super::settings::RedisSettings;
use super::sharding::test_commands;
use crate::engine::bucket::Charge;
use crate::store::clock::Clock;
use crate::store::interface::Access;

const MAX_REDIRECTS: usize = 4;

/// Connects to the server that holds one hash tag's buckets.
pub(super) struct ShardConnector {
    pub settings: Arc<RedisSettings>,
    pub nodes: Arc<Nodes>,
    pub tag: usize,
}

impl ShardConnector {
    /// For a reader, which need not know that the server takes writes.
    pub async fn without_probe(&self) -> RedisResult<ShardConnection> {
        let node = self
            .nodes
            .primaries(slot_of(self.tag))
            .await?
            .swap_remove(0);
        Ok(ShardConnection::new(
            node,
            &self.settings,
            &self.nodes,
            self.tag,
        ))
    }
}

impl Connector for ShardConnector {
    type Connection = ShardConnection;

    /// If a Cluster's nodes disagree on the primary, the first candidate to take a write is used.
    async fn connect(&self) -> RedisResult<ShardConnection> {
        let primaries = self.nodes.primaries(slot_of(self.tag)).await?.into_iter();
        let tries = primaries.map(|node| {
            Box::pin(ShardConnection::open_on(
                node,
                &self.settings,
                &self.nodes,
                self.tag,
            ))
        });
        Ok(select_ok(tries).await?.0)
    }
}

/// The connection to the server that holds one hash tag's buckets or, on a single server, all of
/// them. It follows Cluster redirects and Sentinel failovers.
pub(super) struct ShardConnection {
    settings: Arc<RedisSettings>,
    nodes: Arc<Nodes>,
    routing_key: Vec<u8>,
    /// Whether this connection runs the sharding test. One for each worker is enough.
    tests_sharding: bool,
    node: parking_lot::Mutex<Arc<Node>>,
    /// What to add to our clock, wrapping, to get Redis's. It stays 0 unless they are hours apart.
    clock_offset: AtomicU64,
}

impl ShardConnection {
    fn new(node: Arc<Node>, settings: &Arc<RedisSettings>, nodes: &Arc<Nodes>, tag: usize) -> Self {
        Self {
            settings: settings.clone(),
            nodes: nodes.clone(),
            routing_key: routing_key(&settings.prefix, tag),
            tests_sharding: tag == 0 && nodes.is_one_address(),
            node: node.into(),
            clock_offset: AtomicU64::new(0),
        }
    }

    async fn open_on(
        node: Arc<Node>,
        settings: &Arc<RedisSettings>,
        nodes: &Arc<Nodes>,
        tag: usize,
    ) -> RedisResult<Self> {
        let connection = Self::new(node, settings, nodes, tag);
        let probe = async {
            connection.probe().await.inspect_err(|error| {
                if connection.tests_sharding && error.code().is_some() {
                    settings.sharding.test_refused();
                }
            })?;
            connection.test_sharding().await
        };
        let probed = within(CONNECT_TIMEOUT.max(settings.timeout), probe).await;
        probed.inspect_err(|_| connection.discard())?;
        Ok(connection)
    }

    /// Runs a script that uses no key on the server of this hash tag.
    pub async fn run_script(&self, source: &str) -> RedisResult<Value> {
        let mut command = redis::cmd("EVAL");
        command.arg(source).arg(1).arg(&self.routing_key);
        self.run(&command).await
    }

    pub async fn run(&self, command: &Cmd) -> RedisResult<Value> {
        self.send(|_| command.clone()).await
    }

    /// A write that changes nothing. Unlike PING it fails on a replica, and follows a moved slot.
    async fn probe(&self) -> RedisResult<()> {
        let mut command = redis::cmd("DEL");
        command.arg(&self.routing_key);
        self.send(|_| command.clone()).await.map(drop)
    }

    /// Sends a command again only when Redis has said that it did not run it.
    async fn send(&self, command: impl Fn(bool) -> Cmd) -> RedisResult<Value> {
        let mut node = self.node.lock().clone();
        let (mut send_source, mut asking, mut redirects) = (false, false, 0);
        loop {
            let (command, mut connection) = (command(send_source), node.connection().await?);
            let reply = if asking {
                let mut pipe = redis::pipe();
                pipe.cmd("ASKING").add_command(command);
                let replies = Box::pin(connection.send_packed_commands(&pipe, 1, 1)).await?;
                replies.into_iter().next().unwrap_or(Value::Nil)
            } else {
                send_on(&mut connection, &command).await?
            };
            let error = match reply.extract_error() {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            if is(&error, ServerErrorKind::NoScript) && !send_source {
                send_source = true;
                continue;
            }
            let target = error
                .redirect_node()
                .and_then(|(to, _)| to.rsplit_once(':'));
            let target = target.and_then(|(host, port)| Some((host, port.parse().ok()?)));
            let from_cluster = target.is_some() || is(&error, ServerErrorKind::TryAgain);
            if from_cluster && self.nodes.is_one_address() && host_of(&node.server).is_some() {
                self.settings.sharding.saw_cluster();
            }
            match target {
                Some((host, port)) if self.nodes.is_cluster() && redirects < MAX_REDIRECTS => {
                    redirects += 1;
                    node = self.nodes.node(&sibling(&node.server, host, port));
                    asking = is(&error, ServerErrorKind::Ask);
                    if !asking {
                        *self.node.lock() = node.clone();
                    }
                }
                _ => return Err(error),
            }
        }
    }
}

impl Connection for ShardConnection {
    fn discard(&self) {
        self.nodes.discard(&self.node.lock());
    }

    /// The batchers of a node share its socket, so one answer serves them all. After a failure or a
    /// redirect each sends its own, and so learns of it too.
    async fn heartbeat(&self) -> RedisResult<()> {
        let node = self.node.lock().clone();
        let mut last = node.last_heartbeat.lock().await;
        // The margin is for a timer that fired late the last time.
        if last.is_some_and(|at| at.elapsed() < HEARTBEAT.mul_f32(0.95)) {
            return Ok(());
        }
        let sent_at = Instant::now();
        self.probe().await?;
        if Arc::ptr_eq(&node, &self.node.lock()) {
            *last = Some(sent_at);
        }
        Ok(())
    }

    async fn test_sharding(&self) -> RedisResult<()> {
        let sharding = &self.settings.sharding;
        if self.tests_sharding && sharding.needs_test() {
            let (node, commands) = (
                self.node.lock().clone(),
                test_commands(&self.settings.prefix),
            );
            let mut connection = node.connection().await?;
            sharding.learn(
                &connection
                    .send_packed_commands(&commands, 0, commands.len())
                    .await?,
            );
        }
        Ok(())
    }

    async fn settle(&self, calls: Vec<&[Charge]>, access: Access) -> RedisResult<Settled> {
        let settings = &self.settings;
        // Only a proxy needs the routing key. In a Cluster it would do harm: the key never exists,
        // and while a slot moves Redis refuses a script that has both present and missing keys.
        let routing_key = self.nodes.is_one_address().then_some(&*self.routing_key);
        let (prefix, now) = (&settings.prefix, settings.clock.manual());
        let expected_now = || {
            Clock::Real
                .now()
                .wrapping_add(self.clock_offset.load(Relaxed))
        };
        let mut batch = Batch::new(calls, prefix, routing_key, access, now, expected_now);
        let mut may_retry = true;
        loop {
            let reply = self.send(|send_source| batch.command(send_source)).await?;
            match Batch::unexpected_time(&reply) {
                Some(time) if std::mem::take(&mut may_retry) => {
                    self.clock_offset
                        .store(time.wrapping_sub(Clock::Real.now()), Relaxed);
                    batch =
                        Batch::new(batch.into_calls(), prefix, routing_key, access, now, || {
                            time
                        });
                }
                _ => return batch.replay(&reply),
            }
        }
    }

    /// Sentinel has to be asked, because after a planned failover the old master takes writes for
    /// some seconds more, and so no error would tell us to move.
    async fn follow_sentinel(&self) -> Infallible {
        loop {
            let known = self.node.lock().clone();
            self.nodes.master_differs(&known).await;
            if let Some(master) = self.nodes.primaries(0).await.into_iter().flatten().next() {
                *self.node.lock() = master;
            }
        }
    }
}

/// Sends a command, and turns the error of a connection that was already closed into one that
/// [`was_not_run`](super::errors::was_not_run) accepts.
///
/// The redis crate gives the same error for that as for a connection that breaks with the command
/// on its way, when it may have run. They differ only in timing: the first fails on the first poll.
async fn send_on(connection: &mut MultiplexedConnection, command: &Cmd) -> RedisResult<Value> {
    let mut reply = pin!(connection.send_packed_command(command));
    match reply.as_mut().now_or_never() {
        Some(Err(error)) => Err((
            ErrorKind::Client,
            "the connection is closed",
            error.to_string(),
        )
            .into()),
        Some(reply) => reply,
        None => reply.await,
    }
}
