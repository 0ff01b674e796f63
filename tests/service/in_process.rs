//! The decision path without its ports, on a clock that the test sets.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use jiff::Timestamp;
use rategate::engine::rules::{Entry, FailurePolicy, RuleSet};
use rategate::engine::{Call, Descriptor, Policy, parse_limit};
use rategate::limiter::{Limiter, Shared};
use rategate::source::LoadedRules;
use rategate::store::redis::{Health, RedisAddress, RedisSettings, Sharding};
use rategate::store::{AnyStore, Clock, MemoryStore, RedisStore};

use crate::support::{PATIENCE, Redis};

/// With buckets in `redis`, or else in memory.
pub fn limiter(redis: Option<&Redis>, now: &Arc<AtomicU64>) -> Limiter {
    let clock = || Clock::Manual(now.clone());
    let default_limit = parse_limit("1/1d,burst=7").ok();
    let shared = Shared {
        policy: Policy::new(FailurePolicy::Error, default_limit, false),
        catalog: Arc::default(),
        memory: MemoryStore::new(1_000_000, clock()).into(),
        collectors: Vec::new(),
    };
    let store = match redis {
        Some(redis) => AnyStore::redis(
            connect(&redis.url(), clock()),
            shared.memory.clone(),
            Arc::default(),
        ),
        None => AnyStore::Memory(shared.memory.clone()),
    };
    Limiter::new(shared.into(), store)
}

pub fn connect(url: &str, clock: Clock) -> RedisStore {
    let settings = RedisSettings {
        address: RedisAddress::parse(url, None, None).unwrap(),
        prefix: "rg:".into(),
        timeout: PATIENCE,
        clock,
        health: Health::default(),
        sharding: Sharding::default(),
    };
    RedisStore::start(&settings.into()).unwrap()
}

/// The rules of these files, which must all be valid.
pub fn valid(files: &LoadedRules) -> RuleSet {
    let rules = RuleSet::new(&files.definitions, None, Timestamp::UNIX_EPOCH);
    let rules = rules.with_matchers(&files.matchers, None);
    let problems: Vec<_> = rules.problems().map(|(_, e)| e.to_string()).collect();
    assert!(problems.is_empty(), "{problems:?}");
    rules
}

/// A descriptor from `key=value,key=value`.
pub fn descriptor(entries: &str, cost: Option<u64>) -> Descriptor {
    let entries = entries.split(',').filter_map(|pair| pair.split_once('='));
    Descriptor {
        entries: entries.map(|(key, value)| Entry::new(key, value)).collect(),
        cost,
        ..Descriptor::default()
    }
}

pub fn call(descriptor: Descriptor) -> Call {
    Call::new("default".into(), vec![descriptor]).unwrap()
}
