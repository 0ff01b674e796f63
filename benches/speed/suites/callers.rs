//! A million callers from Postgres: loading them, looking them up, and following their changes.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::lab::{Case, Lab};
use crate::load::{KEY, Load, Work};
use crate::server::Server;
use crate::support::{PATIENCE, Postgres};
use crate::table::{RATE, Target, median};
use crate::usage::peak_megabytes;

const DOMAIN: &str = "callers";

pub async fn callers(lab: &Lab) -> Result<()> {
    let (keys, ranges) = (lab.size(1_000_000), lab.size(100_000));
    let postgres = Postgres::start_with(&["shared_buffers=256MB"]).await;
    let settings = lab.settings().postgres(&postgres);
    // Migrates.
    drop(settings.start().await);
    postgres
        .execute(&format!(
            "INSERT INTO rategate.callers SELECT '{DOMAIN}', 'key', 'k_live_' || to_char(n, 'FM00000000'), \
             ARRAY['customer=' || n, 'plan=pro', 'billing_start=' || date '2026-01-01' + n % 365, \
             'tz=Europe/Berlin'] FROM generate_series(0, {keys} - 1) AS n"
        ))
        .await;

    println!("\n## A million callers\n");
    let start = Instant::now();
    let idle = lab.in_memory(settings.clone()).await?;
    Target::AtMost(10.0).report("Seconds until ready", Some(start.elapsed().as_secs_f64()));
    let peak = || peak_megabytes(idle.pid.context("no process")?).map(Some);
    Target::AtMost(250.0).report("Peak memory by then, MB", peak()?);
    let one = format!("(domain, entry, value) = ('{DOMAIN}', 'key', 'k_live_00000000')");
    let mut seconds = Vec::new();
    for _ in 0..lab.options.rounds {
        seconds.extend(suspend_and_restore(&postgres, &idle, &one).await?);
    }
    Target::AtMost(1.0).report("Seconds until one row's change is live", median(seconds));
    let seconds = suspend_and_restore(&postgres, &idle, "true").await?;
    Target::None.report(
        "Seconds until a change of every row is live",
        median(seconds),
    );
    Target::AtMost(250.0).report("Peak memory through two such changes, MB", peak()?);
    drop(idle);

    // Blocks of nine lengths that do not overlap.
    postgres
        .execute(&format!(
            "INSERT INTO rategate.callers SELECT '{DOMAIN}', 'address', \
             set_masklen(inet '10.0.0.0' + (n << 8), 24 + n % 9), '{{list=known}}' \
             FROM generate_series(0, {ranges} - 1) AS n"
        ))
        .await;
    postgres.execute("VACUUM ANALYZE rategate.callers").await;
    let servers = [
        lab.on_redis(lab.settings()).await?,
        lab.on_redis(settings).await?,
    ];
    let by_key = Work::envoy(DOMAIN, &[format!("key=k_live_{KEY}")], lab.size(100_000));
    let address = |n: u32| Ipv4Addr::from_bits(Ipv4Addr::new(10, 0, 0, 0).to_bits() + (n << 8));
    let addresses = (0..ranges).map(|n| vec![format!("address={}", address(n))]);
    let by_address = Work::envoy_varied(DOMAIN, addresses, ranges);
    for (name, work) in [("A million keys", by_key), ("100,000 ranges", by_address)] {
        let named = ["No callers", name].into_iter().zip(&servers);
        let cases =
            Vec::from_iter(named.map(|(name, server)| Case::new(name, server, Load::full(&work))));
        let rows = lab
            .compare(&format!("Looking up callers: {name}"), &cases)
            .await?;
        rows[1].versus(&rows[0], RATE, Target::AtLeast(0.9));
    }
    Ok(())
}

/// The seconds from each of two commits until the server answers by it.
async fn suspend_and_restore(postgres: &Postgres, server: &Server, rows: &str) -> Result<Vec<f64>> {
    let grpc = &server.rategate.as_ref().context("not rategate")?.grpc;
    let mut seconds = Vec::new();
    for (plan, allowed) in [("suspended", false), ("pro", true)] {
        postgres
            .execute(&format!(
                "UPDATE rategate.callers SET adds[2] = 'plan={plan}' WHERE {rows}"
            ))
            .await;
        let start = Instant::now();
        while grpc.allows(DOMAIN, &["key=k_live_00000000"]).await != allowed {
            ensure!(start.elapsed() < 2 * PATIENCE, "the change is not live");
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        seconds.push(start.elapsed().as_secs_f64());
    }
    Ok(seconds)
}
