//! Sends a batch to the server that holds its buckets.

use std::sync::Arc;

use redis::{Cmd, ErrorKind, RedisError, RedisResult, ServerErrorKind, Value};

use super::RedisSettings;
use super::address::sibling;
use super::batch::Batch;
use super::key::{KeyWriter, slot_of};
use super::nodes::{CONNECT_TIMEOUT, Node, Nodes, within};
use crate::bucket::{BucketId, Charge, Outcome};
use crate::store::Access;

const MAX_REDIRECTS: usize = 4;

/// The way to the buckets of one hash tag or, outside a Cluster, to all of them.
pub(super) struct Link {
    settings: Arc<RedisSettings>,
    nodes: Arc<Nodes>,
    tag: usize,
    node: parking_lot::Mutex<Arc<Node>>,
}

impl Link {
    /// Finds the server and checks that it takes writes.
    pub async fn open(
        settings: &Arc<RedisSettings>,
        nodes: &Arc<Nodes>,
        tag: usize,
    ) -> RedisResult<Self> {
        let link = Self {
            settings: settings.clone(),
            nodes: nodes.clone(),
            tag,
            node: nodes.primary(slot_of(tag)).await?.into(),
        };
        let probed = within(CONNECT_TIMEOUT.max(settings.timeout), link.probe()).await;
        probed.inspect_err(|_| link.discard())?;
        Ok(link)
    }

    pub fn discard(&self) {
        self.nodes.discard(&self.node.lock());
    }

    /// A write that changes nothing. Unlike PING it fails on a replica, and follows a moved slot.
    pub async fn probe(&self) -> RedisResult<()> {
        let mut writer = KeyWriter::new(&self.settings.prefix);
        let mut command = redis::cmd("DEL");
        command.arg(writer.key(BucketId(self.tag as u128)));
        self.send(|_| command.clone()).await.map(drop)
    }

    /// Settles `calls` in one script, and gives each call's outcomes.
    pub async fn settle(
        &self,
        calls: Vec<&[Charge]>,
        access: Access,
    ) -> RedisResult<Vec<Vec<Outcome>>> {
        let settings = &self.settings;
        let batch = Batch::new(calls, &settings.prefix, access, settings.clock.manual());
        batch.outcomes(&self.send(|send_source| batch.command(send_source)).await?)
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
                connection.send_packed_command(&command).await?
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
            match target {
                Some((host, port)) if self.nodes.is_cluster() && redirects < MAX_REDIRECTS => {
                    redirects += 1;
                    node = self.nodes.node(&sibling(&node.info, host, port));
                    asking = is(&error, ServerErrorKind::Ask);
                    if !asking {
                        *self.node.lock() = node.clone();
                    }
                }
                _ => return Err(error),
            }
        }
    }

    /// Moves to the master that Sentinel names, for as long as it is polled. After a planned
    /// failover the old master takes writes for some seconds more, so no error would tell us.
    pub async fn follow_sentinel(&self) -> std::convert::Infallible {
        loop {
            let known = self.node.lock().clone();
            self.nodes.master_differs(&known).await;
            if let Ok(master) = self.nodes.primary(0).await {
                *self.node.lock() = master;
            }
        }
    }
}

pub(super) fn is(error: &RedisError, kind: ServerErrorKind) -> bool {
    error.kind() == ErrorKind::Server(kind)
}
