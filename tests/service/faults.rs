//! Faults on real processes, under load on two replicas. Every answer is recorded and then checked.
//! `tests/soak` repeats each fault many times.

mod cluster;
mod history;
mod postgres;
mod redis;
mod rollout;

use self::history::{Load, RULES};
use crate::support::{Builder, Rategate};

/// With the default `--redis-timeout`.
fn on(redis_url: &str) -> Builder {
    Rategate::builder()
        .rules(RULES)
        .env("RATEGATE_REDIS_URL", redis_url)
}

async fn under_load(settings: &Builder) -> Load {
    Load::start(tokio::join!(settings.start(), settings.start()).into())
}

/// How often each fault is repeated.
fn rounds() -> std::ops::Range<u64> {
    0..std::env::var("SOAK_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap())
}
