//! What it costs Redis that 100 replicas see each other.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::{StreamExt, stream};
use serde_json::Value;
use tokio::time::sleep;

use crate::lab::Lab;
use crate::launch::ADMIN_TOKEN;
use crate::server::loopback;
use crate::support::{Rategate, Redis, eventually, http};
use crate::table::Target;
use crate::usage::RedisUsage;

const RULES: &str = "rules: [{name: each, match: [user], rate: 1000, period: 1d}]";
/// For each replica, which is more than its report has room for.
const CALLERS: usize = 250;

pub async fn fleet(lab: &Lab) -> Result<()> {
    let (redis, count) = (Redis::start().await, lab.size(100) as usize);
    let settings = lab
        .settings()
        .rules(RULES)
        .redis(&redis)
        .args(["--workers", "1"]);
    let started = stream::iter(0..count.max(2)).map(|_| settings.start());
    let replicas: Vec<_> = started.buffered(4).collect().await;
    for replica in &replicas {
        let users = Vec::from_iter((0..CALLERS).map(|_| format!("user={:x}", fastrand::u64(..))));
        let users = Vec::from_iter(users.iter().map(String::as_str));
        ensure!(
            replica.grpc.allows("default", &users).await,
            "a call was denied"
        );
    }
    // A question also tells each replica the size of the fleet, which sets its pace.
    // The first makes them all derive their keys at once, on the same few cores.
    eventually("all replicas answer", async || {
        watch(&replicas).await.is_ok()
    })
    .await;

    let length = lab.options.seconds * 20;
    let idle = async || {
        sleep(length).await;
        Ok(())
    };
    let unwatched = percent(&redis, length, idle).await?;
    let watched = percent(&redis, length, async || watch(&replicas).await).await?;
    // Without the right to the roster's keys, only the workers' own heartbeats are left.
    redis.query::<()>(&["ACL", "SETUSER", "default", "resetkeys", "~rg:1*"]);
    sleep(Duration::from_secs(3)).await;
    let without = percent(&redis, length, idle).await?;

    println!("\n## Redis's CPU for {} idle replicas\n", replicas.len());
    Target::None.report("Without the fleet, % of a core", Some(without));
    Target::AtMost(1.0).report("The fleet adds, unwatched, %", Some(unwatched - without));
    Target::AtMost(1.0).report("The fleet adds, watched, %", Some(watched - without));
    Ok(())
}

/// Asks as an open console does.
async fn watch(replicas: &[Rategate]) -> Result<()> {
    let client = http().build()?;
    for path in ["status", "top"] {
        let url = format!("http://{}/api/v1/{path}", replicas[0].admin_addr);
        let answer: Value = client
            .get(url)
            .bearer_auth(ADMIN_TOKEN)
            .send()
            .await?
            .json()
            .await?;
        let listed = answer.get("fleet").unwrap_or(&answer)["replicas"].as_array();
        let count = listed.map_or(0, Vec::len);
        ensure!(count == replicas.len(), "{path} covers {count} replicas");
    }
    sleep(Duration::from_secs(1)).await;
    Ok(())
}

/// Redis's share of a core while `step` is repeated for `length`.
async fn percent(
    redis: &Redis,
    length: Duration,
    step: impl AsyncFn() -> Result<()>,
) -> Result<f64> {
    let used = || RedisUsage::of(&[loopback(redis.port)]).map(|usage| usage.cpu_seconds[0]);
    let (start, before) = (Instant::now(), used()?);
    while start.elapsed() < length {
        step().await?;
    }
    Ok((used()? - before) * 100.0 / start.elapsed().as_secs_f64())
}
