//! What can be measured, by name. Targets against a peer were set for Limitador.

mod admin;
mod footprint;
mod latency;
mod proxy;
mod rules;
mod throughput;
mod transport;

use std::sync::Arc;

use anyhow::Result;
use clap::ValueEnum;

use crate::lab::{Case, Lab};
use crate::load::{KEY, Load, Work};
use crate::options::Peer;
use crate::server::Server;

const CEILING: &str = "Empty tonic handler";
const ON_REDIS: &str = "rategate, Redis";

#[derive(Clone, Copy, ValueEnum)]
pub enum Suite {
    /// Redis and memory stores, beside the empty handler
    Core,
    /// One hot key, and a flood on a spent one
    Hot,
    /// Four descriptors a call, with mixed algorithms
    Four,
    /// The route/key RPC and HTTP JSON
    Apis,
    /// One call at a time
    Lone,
    /// Latency on a fixed schedule, at half of the top rate
    Paced,
    /// 100,000 rules, 10,000 CIDRs, 1,000 patterns
    Rules,
    /// Reloading those rules under load
    Reload,
    /// 1, 16 and 1,000 connections, and mutual TLS
    Connections,
    /// A Redis Cluster of three
    Cluster,
    /// Through real Envoy (`tests/run --install` fetches it)
    Envoy,
    /// Memory, idle CPU, time to ready, Redis bytes a bucket
    Footprint,
    /// 10 and 5 million keys, skewed keys, 1 KB values, 32 descriptors
    Sizes,
    /// What top callers and unmatched shapes cost
    Bookkeeping,
    /// `apply`, and the console's requests, with 100,000 rules in Postgres
    Admin,
    /// All of the above
    All,
}

impl Suite {
    pub async fn run(self, lab: &Lab) -> Result<()> {
        match self {
            Self::Core => throughput::core(lab).await,
            Self::Hot => throughput::hot(lab).await,
            Self::Four => throughput::four(lab).await,
            Self::Apis => transport::apis(lab).await,
            Self::Lone => latency::lone(lab).await,
            Self::Paced => latency::paced(lab).await,
            Self::Rules => rules::many(lab).await,
            Self::Reload => rules::reload(lab).await,
            Self::Connections => transport::connections(lab).await,
            Self::Cluster => transport::cluster(lab).await,
            Self::Envoy => proxy::envoy(lab).await,
            Self::Footprint => footprint::footprint(lab).await,
            Self::Sizes => throughput::sizes(lab).await,
            Self::Bookkeeping => admin::bookkeeping(lab).await,
            Self::Admin => admin::many_rules(lab).await,
            Self::All => {
                for suite in Self::value_variants() {
                    if !matches!(suite, Self::All) {
                        Box::pin(suite.run(lab)).await?;
                    }
                }
                Ok(())
            }
        }
    }
}

/// One descriptor, whose `user` is one of `keys`.
fn users(domain: &str, keys: u32) -> Arc<Work> {
    Work::envoy(domain, &[format!("user={KEY}")], keys)
}

/// The load that the others are variations of.
fn usual_load(lab: &Lab) -> Load {
    Load::full(&users("bench", lab.size(100_000)))
}

fn peer_case(peer: &Peer, load: &Load) -> Case {
    let store = if peer.redis.is_some() {
        "Redis"
    } else {
        "memory"
    };
    Case::new(
        format!("{}, {store}", peer.name),
        &Server::peer(peer),
        load.clone(),
    )
}

fn peers_on_redis(lab: &Lab, load: &Load) -> Vec<Case> {
    let peers = lab.options.peers.iter().filter(|peer| peer.redis.is_some());
    peers.map(|peer| peer_case(peer, load)).collect()
}
