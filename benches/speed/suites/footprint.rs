//! What the server takes besides time for each call.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::time::sleep;

use super::cases::{ON_REDIS, peers_on_redis, users};
use crate::lab::{Case, Lab, fill};
use crate::load::{KEY, Load, Work};
use crate::support::{PATIENCE, Redis};
use crate::table::{MEMORY, Target, median};
use crate::usage::{self, RedisUsage};

pub async fn footprint(lab: &Lab) -> Result<()> {
    let server = lab.on_redis(lab.settings()).await?;
    // Keys that no earlier run has left in a peer's Redis.
    let fresh = [format!("user={:04x}{KEY}", fastrand::u16(..))];
    let load = Load::full(&Work::envoy("bench", &fresh, lab.size(100_000)));
    let ours = [Case::new(ON_REDIS, &server, load.clone())];
    let our_bytes = bytes_a_bucket(&ours[0])?;

    let rows = lab.compare("Footprint", &ours).await?;
    Target::AtMost(40.0).report("Peak memory under load, MB", rows[0].median(MEMORY));
    let idle = idle_percent(lab, server.pid.context("no process")?).await?;
    Target::AtMost(0.5).report("Idle CPU, %", Some(idle));
    Target::AtMost(200.0).report("Milliseconds until ready", millis_until_ready(lab).await?);
    Target::AtMost(150.0).report("Redis bytes a bucket", Some(our_bytes));
    for peer in peers_on_redis(lab, &load) {
        Target::None.report(
            &format!("Redis bytes a bucket, {}", peer.name),
            Some(bytes_a_bucket(&peer)?),
        );
    }
    Ok(())
}

fn bytes_a_bucket(case: &Case) -> Result<f64> {
    // What Redis spends once, on the script and the connection, is no part of a bucket.
    fill(&case.server, &Load::full(&users("bench", 1000)))?;
    let before = RedisUsage::of(&case.server.redis)?.bytes;
    fill(&case.server, &case.load)?;
    let after = RedisUsage::of(&case.server.redis)?.bytes;
    Ok((after - before) / f64::from(case.load.work.keys))
}

/// Over twenty rounds' length, so that by default it takes in two refreshes of the rules.
async fn idle_percent(lab: &Lab, pid: u32) -> Result<f64> {
    let (start, before) = (Instant::now(), usage::cpu_seconds(pid)?);
    sleep(lab.options.seconds * 20).await;
    Ok((usage::cpu_seconds(pid)? - before) * 100.0 / start.elapsed().as_secs_f64())
}

/// From starting the process to a 200 from `/readyz`, with rule files and Redis.
async fn millis_until_ready(lab: &Lab) -> Result<Option<f64>> {
    let redis = Redis::start().await;
    let settings = lab.settings().redis(&redis);
    let mut millis = Vec::new();
    for _ in 0..lab.options.rounds {
        let start = Instant::now();
        let server = lab.cores.on_server(async { settings.spawn() }).await?;
        while server.probe("/readyz").await != Some(200) {
            ensure!(
                start.elapsed() < PATIENCE,
                "not ready: {}",
                server.process.log()
            );
            sleep(Duration::from_millis(1)).await;
        }
        millis.push(start.elapsed().as_secs_f64() * 1e3);
    }
    Ok(median(millis))
}
