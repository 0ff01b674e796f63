//! Hands each of a call's charges to the batcher for its hash tag.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use futures_util::future::join_all;
use redis::RedisResult;

use super::batcher::Batcher;
use super::key::TAG_COUNT;
use super::large_calls::{Turn, USUAL_CHARGES};
use super::nodes::Nodes;
use super::settings::RedisSettings;
use super::shard_connection::ShardConnector;
use crate::engine::bucket::{Charge, Role};
use crate::store::interface::{Access, Answer, Store};

/// One per worker, so that workers share no connection and no lock.
pub struct RedisStore {
    /// One for each hash tag. A single server needs only the first.
    batchers: [OnceLock<Batcher>; TAG_COUNT],
    nodes: Arc<Nodes>,
    settings: Arc<RedisSettings>,
}

impl RedisStore {
    /// Connects in the background, on the current runtime.
    pub fn start(settings: &Arc<RedisSettings>) -> RedisResult<Self> {
        let store = Self {
            batchers: std::array::from_fn(|_| OnceLock::new()),
            nodes: Nodes::new(settings).into(),
            settings: settings.clone(),
        };
        for tag in 0..store.batchers_in_use() {
            store.batcher(tag);
        }
        Ok(store)
    }

    /// Settles each hash tag's charges separately, and puts the answers back in the call's order.
    async fn charge_in_parts(
        &self,
        charges: &[Charge],
        access: Access,
        deadline: tokio::time::Instant,
        turn: Option<Turn>,
    ) -> Vec<Answer> {
        let tag_of = |at: usize| charges[at].bucket.partition();
        let mut order: Vec<usize> = (0..charges.len()).collect();
        order.sort_by_key(|&i| tag_of(i));
        let parts = order.chunk_by(|&a, &b| tag_of(a) == tag_of(b));
        let answers = parts.map(|part| {
            let charge = |&i: &usize| match charges[i].role {
                // A call needs room in only one of its quotas, and the others may be on another
                // shard. So a quota must not deny its part; the whole call is judged once all parts
                // have answered.
                Role::Quota => Charge {
                    role: Role::Shadow,
                    ..charges[i]
                },
                Role::Enforce | Role::Shadow => charges[i],
            };
            let tag = tag_of(part[0]);
            self.batcher(tag).charge(
                part.iter().map(charge).collect(),
                access,
                deadline,
                turn.clone(),
            )
        });
        let answers = join_all(answers).await.into_iter().flatten();
        let mut answers: Vec<_> = order.iter().zip(answers).collect();
        answers.sort_unstable_by_key(|(place, _)| **place);
        answers.into_iter().map(|(_, answer)| answer).collect()
    }

    fn batchers_in_use(&self) -> usize {
        match self.nodes.is_cluster() || self.settings.sharding.is_sharded() {
            true => TAG_COUNT,
            false => 1,
        }
    }

    fn batcher(&self, tag: usize) -> &Batcher {
        self.batchers[tag].get_or_init(|| {
            let connector = ShardConnector {
                settings: self.settings.clone(),
                nodes: self.nodes.clone(),
                tag,
            };
            Batcher::start(self.settings.clone(), connector, tag)
        })
    }
}

impl Store for RedisStore {
    async fn charge(
        &self,
        charges: &[Charge],
        access: Access,
        deadline: Option<Instant>,
    ) -> Vec<Answer> {
        let batchers = self.batchers_in_use();
        let tag_of = |charge: &Charge| charge.bucket.partition() % batchers;
        let Some(tag) = charges.first().map(tag_of) else {
            return Vec::new();
        };
        let latest = tokio::time::Instant::now() + self.settings.timeout;
        let deadline = deadline.map_or(latest, |deadline| latest.min(deadline.into()));
        let mut turn = None;
        if charges.len() > USUAL_CHARGES {
            let large_calls = &self.settings.health.large_calls;
            turn = Box::pin(large_calls.turn(charges.len(), deadline)).await;
            if turn.is_none() {
                return charges.iter().map(|_| Answer::NotStored(None)).collect();
            }
        }
        if charges.iter().any(|charge| tag_of(charge) != tag) {
            // Boxed, so that the usual call's future stays small.
            return Box::pin(self.charge_in_parts(charges, access, deadline, turn)).await;
        }
        self.batcher(tag)
            .charge(charges.to_vec(), access, deadline, turn)
            .await
    }
}
