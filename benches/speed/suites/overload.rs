//! What is still answered in time when more is offered than the server can decide, and after it stalls.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::time::sleep;

use super::cases::{CEILING, DEADLINE, IN_MEMORY, ON_REDIS, callers, from_envoy};
use crate::lab::{Case, Lab, settle};
use crate::table::{DEGRADED, MEMORY, OFFERED, RATE, Row, Table, Target, median};

const FLOODS: [f64; 2] = [1.2, 2.0];
const PAUSE: Duration = Duration::from_millis(300);
/// The share of the top rate at which the server is paused.
const BUSY: f64 = 0.85;
/// Answers are in time again from the start of a span this long in which 99% are.
const CALM: Duration = Duration::from_millis(100);

pub async fn overload(lab: &Lab) -> Result<()> {
    for connections in [8, 32, 256] {
        on_connections(lab, connections).await?;
    }
    Ok(())
}

/// On new servers, so that their peak memory is this load's.
async fn on_connections(lab: &Lab, connections: usize) -> Result<()> {
    let timing = lab.timing(5, 4);
    println!(
        "\n## Overload on {connections} connections\n\nThe keys and limits of `production`, and a local Redis. Calls/s counts \
         the answers within {DEADLINE:?}. Floods are {} rounds of {:?}.\n",
        timing.rounds, timing.length
    );
    let cases = [
        (CEILING, lab.ceiling().await?),
        (IN_MEMORY, lab.in_memory(lab.settings()).await?),
        (ON_REDIS, lab.on_redis(lab.settings()).await?),
    ]
    .map(|(name, server)| from_envoy(name, &server, &callers(lab, false), connections));
    let top = lab.top_rates(&cases, lab.timing(3, 1)).await?;
    let rate = |row: &Row| {
        let rate = row.median(RATE).filter(|&rate| rate > 0.0);
        rate.with_context(|| format!("{} answers nothing in time", row.name))
    };
    let rates = top.iter().map(rate).collect::<Result<Vec<_>>>()?;

    let mut recoveries = vec![Vec::new(); cases.len()];
    for _ in 0..timing.rounds {
        for ((case, rate), millis) in cases.iter().zip(&rates).zip(&mut recoveries) {
            millis.push(millis_to_recover(case, rate * BUSY, timing.length).await?);
        }
    }
    let recoveries: Vec<_> = recoveries.into_iter().map(median).collect();
    Table::new(&top, &[RATE])
        .numbers(
            "In time again after a pause, ms",
            recoveries.iter().copied(),
        )
        .print();

    let floods = cases.iter().zip(&rates).flat_map(|(case, rate)| {
        FLOODS.map(|times| Case {
            name: format!("{}, {times} × top", case.name),
            ..case.with_load(case.load.clone().per_second(rate * times))
        })
    });
    let rows = lab.measure(&Vec::from_iter(floods), timing).await?;
    let share =
        |(at, row): (usize, &Row)| Some(row.median(RATE)? * 100.0 / rates[at / FLOODS.len()]);
    let shares: Vec<_> = rows.iter().enumerate().map(share).collect();
    Table::new(&rows, &[OFFERED, RATE])
        .numbers("Of the top rate, %", shares.iter().copied())
        .figures(&rows, &[DEGRADED, MEMORY])
        .print();

    // The empty handler has no targets.
    let ours = FLOODS.len()..;
    let least = shares[ours.clone()]
        .iter()
        .flatten()
        .copied()
        .reduce(f64::min);
    Target::AtLeast(70.0).report("rategate's least share of its top rate, %", least);
    let megabytes = rows[ours].iter().filter_map(|row| row.median(MEMORY));
    Target::AtMost(150.0).report("Its peak memory, MB", megabytes.reduce(f64::max));
    let slowest = recoveries[1..].iter().flatten().copied().reduce(f64::max);
    Target::AtMost(200.0).report("Its slowest recovery, ms", slowest);
    Ok(())
}

/// From the end of a pause until answers are in time again. Infinite if that takes over `patience`.
async fn millis_to_recover(case: &Case, rate: f64, patience: Duration) -> Result<f64> {
    let pid = Pid::from_raw(case.server.pid.context("no process")?.cast_signed());
    let mut generator = case
        .with_load(case.load.clone().per_second(rate))
        .connect()?;
    let (order, length) = (case.order, 2 * PAUSE + patience + 2 * CALM);
    let load = tokio::task::spawn_blocking(move || generator.run(order, |_, time| time >= length));
    sleep(PAUSE).await;
    kill(pid, Signal::SIGSTOP)?;
    sleep(PAUSE).await;
    let resumed = Instant::now();
    kill(pid, Signal::SIGCONT)?;

    let tolerated = (rate * CALM.as_secs_f64() / 100.0) as usize;
    let wait = load.await??.first_calm(resumed, CALM, tolerated) - resumed;
    settle(&case.server).await?;
    Ok(if wait > patience {
        f64::INFINITY
    } else {
        wait.as_secs_f64() * 1e3
    })
}
