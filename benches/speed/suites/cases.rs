//! The loads and cases that several suites share.

use std::sync::Arc;
use std::time::Duration;

use crate::lab::{Case, Lab};
use crate::load::{KEY, Load, Order, Work};
use crate::options::Peer;
use crate::server::Server;

pub const CEILING: &str = "Empty tonic handler";
pub const ON_REDIS: &str = "rategate, Redis";
pub const IN_MEMORY: &str = "rategate, memory";
/// Envoy's default timeout.
pub const DEADLINE: Duration = Duration::from_millis(20);

/// One descriptor, whose `user` is one of `keys`.
pub fn users(domain: &str, keys: u32) -> Arc<Work> {
    Work::envoy(domain, &[format!("user={KEY}")], keys)
}

/// The load that the others are variations of.
pub fn usual_load(lab: &Lab) -> Load {
    Load::full(&users("bench", lab.size(100_000)))
}

/// A limit for each of 10,000 callers and one for all, as in `rules/production.yaml`.
pub fn callers(lab: &Lab, is_gubernator: bool) -> Arc<Work> {
    let minute = Duration::from_mins(1);
    let limits = [
        (format!("user={KEY}"), 2_000_000, minute),
        ("all=callers".into(), 60_000_000, minute),
    ];
    limited("production", &limits, lab.size(10_000), is_gubernator)
}

/// A descriptor for each limit. Gubernator has no rules, and is told the calls and the period each time.
pub fn limited(
    domain: &str,
    limits: &[(String, u64, Duration)],
    keys: u32,
    is_gubernator: bool,
) -> Arc<Work> {
    if is_gubernator {
        return Work::gubernator(domain, limits, keys);
    }
    let descriptors: Vec<_> = limits.iter().map(|(entry, ..)| entry.clone()).collect();
    Work::envoy(domain, &descriptors, keys)
}

/// Skewed keys from so many Envoy workers, under Envoy's deadline.
pub fn from_envoy(name: &str, server: &Server, work: &Arc<Work>, connections: usize) -> Case {
    let load = Load::full(work)
        .spread(connections, connections)
        .within(DEADLINE);
    Case {
        order: Order::Skewed,
        ..Case::new(name, server, load)
    }
}

pub fn peer_case(peer: &Peer, load: &Load) -> Case {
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

pub fn peers_on_redis(lab: &Lab, load: &Load) -> Vec<Case> {
    let peers = lab.options.peers.iter().filter(|peer| peer.redis.is_some());
    peers.map(|peer| peer_case(peer, load)).collect()
}
