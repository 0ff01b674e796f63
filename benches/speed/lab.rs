//! Measures cases in interleaved rounds, so that a noisy moment falls on all of them alike.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::hash::BuildHasher;
use std::net::SocketAddr;
use std::slice;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::cores::Cores;
use crate::load::{Answer, Generator, Load, Order, Results};
use crate::options::Options;
use crate::server::Server;
use crate::table::{RATE, Round, Row, Table, USUAL};
use crate::usage::{self, RedisUsage};

pub struct Lab {
    pub options: Options,
    pub cores: Cores,
    /// The servers and kinds of work whose buckets exist already.
    filled: RefCell<HashSet<(SocketAddr, u64)>>,
    spoiled_rounds: Cell<u32>,
}

/// A row to be: one load on one server.
#[derive(Clone)]
pub struct Case {
    pub name: String,
    pub server: Server,
    pub load: Load,
    pub order: Order,
    /// What every call must be told.
    pub expected: Answer,
    /// How long the load must run before a round to reach a steady state, if that is unusually long.
    pub lead_in: Duration,
}

impl Case {
    pub fn new(name: impl Into<String>, server: &Server, load: Load) -> Self {
        Self {
            name: name.into(),
            server: server.clone(),
            load,
            order: Order::Uniform,
            expected: Answer::Allowed,
            lead_in: Duration::ZERO,
        }
    }

    pub fn with_load(&self, load: Load) -> Self {
        Self {
            load,
            ..self.clone()
        }
    }

    pub fn connect(&self) -> Result<Generator> {
        Generator::connect(&self.load, &[self.server.addr])
    }
}

/// How often, and for how long, each case is measured.
#[derive(Clone, Copy)]
pub struct Timing {
    pub rounds: u32,
    pub length: Duration,
}

impl Lab {
    pub fn new(options: Options) -> Result<Self> {
        Ok(Self {
            options,
            cores: Cores::claim()?,
            filled: RefCell::default(),
            spoiled_rounds: Cell::new(0),
        })
    }

    pub fn method(&self) -> String {
        let Options {
            rounds,
            seconds,
            at_most,
            ..
        } = self.options;
        let Cores { load, server } = self.cores;
        let trial = match at_most {
            u32::MAX => String::new(),
            _ => format!("\nA TRIAL: at most {at_most} keys or rules, whatever a row's name says."),
        };
        format!(
            "Servers on CPU {server}; Redis and the load on CPU {load}. Medians of {rounds} \
             interleaved rounds of {seconds:?}, unless stated; a ratio is the median of each round's ratio.\n\
             Unless stated: Envoy's API, Redis, 100,000 keys, 256 calls in flight on one connection.{trial}"
        )
    }

    /// A number of keys or rules, unless this is a trial.
    pub fn size(&self, wanted: u32) -> u32 {
        wanted.min(self.options.at_most)
    }

    pub fn spoiled_rounds(&self) -> u32 {
        self.spoiled_rounds.get()
    }

    /// The options' rounds, divided by `fewer`, each `longer` times as long.
    pub fn timing(&self, fewer: u32, longer: u32) -> Timing {
        Timing {
            rounds: self.options.rounds.div_ceil(fewer),
            length: self.options.seconds * longer,
        }
    }

    /// Measures the cases and prints their table.
    pub async fn compare(&self, title: &str, cases: &[Case]) -> Result<Vec<Row>> {
        println!("\n## {title}\n");
        let rows = self.measure(cases, self.timing(1, 1)).await?;
        Table::new(&rows, &USUAL).print();
        Ok(rows)
    }

    pub async fn measure(&self, cases: &[Case], timing: Timing) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        for case in cases {
            self.warm_up(case).await.context(case.name.clone())?;
            rows.push(Row::new(&case.name));
        }
        for _ in 0..timing.rounds {
            for (case, row) in cases.iter().zip(&mut rows) {
                let round = self.round(case, timing.length).await;
                row.rounds.push(round.context(case.name.clone())?);
            }
        }
        Ok(rows)
    }

    /// The top rate under a deadline. Too few calls in flight leave a server idle and too many are
    /// late, so each case first finds the number that suits it.
    pub async fn top_rates(&self, cases: &[Case], timing: Timing) -> Result<Vec<Row>> {
        let mut suited = Vec::new();
        for case in cases {
            let (connections, mut best) = (case.load.connections, (0.0, case.clone()));
            for in_flight in [64, 128, 256, 512, 1024] {
                if in_flight < connections {
                    continue;
                }
                let tried = case.with_load(case.load.clone().spread(connections, in_flight));
                let rate = self.rate(&tried, timing.length / 3).await?;
                if rate > best.0 {
                    best = (rate, tried);
                } else if rate <= best.0 * 0.7 {
                    break;
                }
            }
            suited.push(best.1);
        }
        self.measure(&suited, timing).await
    }

    /// The answers a second in one round.
    pub async fn rate(&self, case: &Case, length: Duration) -> Result<f64> {
        let rows = self
            .measure(slice::from_ref(case), Timing { rounds: 1, length })
            .await?;
        rows[0].median(RATE).context("the rate is unknown")
    }

    /// Creates every bucket, so that the rounds measure a steady state, and tries the load.
    pub async fn warm_up(&self, case: &Case) -> Result<()> {
        let work = foldhash::fast::FixedState::default().hash_one(&case.load.work);
        if self.filled.borrow_mut().insert((case.server.addr, work)) {
            fill(&case.server, &case.load)?;
        }
        case.connect()?
            .run(case.order, |_, time| time >= self.options.seconds / 5)?;
        settle(&case.server).await?;
        if let Some(metrics) = case.server.metrics().await {
            let unmatched = metrics.sum("rategate_unmatched_total", &[]);
            ensure!(unmatched == 0.0, "{unmatched} calls matched no rule");
        }
        Ok(())
    }

    /// `None` if the round does not count.
    pub async fn round(&self, case: &Case, length: Duration) -> Result<Option<Round>> {
        let mut generator = case.connect()?;
        if case.load.deadline.is_some() {
            // Leases and caches have lapsed since this server's last turn.
            generator.run(case.order, |_, time| time >= case.lead_in.max(length / 2))?;
        }
        let before = Reading::take(&case.server).await?;
        let results = generator.run(case.order, |_, time| time >= length)?;
        let round = self.conclude(case, &before, &results).await;
        drop(generator);
        settle(&case.server).await?;
        round
    }

    /// Turns what happened since `before` into figures. A round counts only if every answer is the
    /// expected one. Without a deadline, no call may fail or be degraded either.
    pub async fn conclude(
        &self,
        case: &Case,
        before: &Reading,
        results: &Results,
    ) -> Result<Option<Round>> {
        // Read ahead of the scrape, whose cost is no part of the round.
        let cpu_seconds = case.server.cpu_seconds()?;
        let after = Reading::take(&case.server).await?;
        let degraded = after.degraded - before.degraded;
        let [allowed, denied, failed] =
            [Answer::Allowed, Answer::Denied, Answer::Failed].map(|answer| results.count(answer));
        let answers = results.count(case.expected);
        let is_flawed = degraded > 0.0 || failed > 0;
        if answers < allowed + denied || is_flawed && case.load.deadline.is_none() {
            println!(
                "A round of \"{}\" does not count: {allowed} allowed, {denied} denied, \
                 {failed} failed; {degraded} degraded.\n",
                case.name
            );
            self.spoiled_rounds.update(|rounds| rounds + 1);
            return Ok(None);
        }
        let (calls, seconds) = (results.calls() as f64, results.elapsed.as_secs_f64());
        let micros_a_call = |seconds: f64| seconds * 1e6 / calls;
        let server_seconds = cpu_seconds.zip(before.cpu_seconds).map(|(a, b)| a - b);
        let on_redis = !case.server.redis.is_empty();
        let nodes = after
            .redis
            .cpu_seconds
            .iter()
            .zip(&before.redis.cpu_seconds);
        let node_seconds = nodes.map(|(after, before)| after - before);
        let redis_seconds: f64 = node_seconds.clone().sum();
        Ok(Some(Round {
            per_second: answers as f64 / seconds,
            offered_per_second: results.offered() as f64 / seconds,
            exact: (answers as f64 - degraded).max(0.0) / calls,
            degraded: degraded / calls,
            redis_cores: on_redis.then(|| redis_seconds / seconds),
            busiest_node: node_seconds
                .reduce(f64::max)
                .map(|most| most / redis_seconds),
            server_micros: server_seconds.map(micros_a_call),
            redis_micros: on_redis.then(|| micros_a_call(redis_seconds)),
            redis_reads: on_redis.then(|| (after.redis.reads - before.redis.reads) / calls),
            p50: results.quantile(0.5),
            p99: results.quantile(0.99),
            slowest: results.quantile(1.0),
            late: results.slower_than(Duration::from_millis(20)) as f64,
            peak_megabytes: case.server.pid.map(usage::peak_megabytes).transpose()?,
        }))
    }
}

/// Waits, for five seconds at most, while the server works off calls that were given up. It would
/// otherwise take its core from the next one.
pub async fn settle(server: &Server) -> Result<()> {
    const STEP: Duration = Duration::from_millis(10);
    for _ in 0..500 {
        let before = server.cpu_seconds()?;
        tokio::time::sleep(STEP).await;
        let used = server.cpu_seconds()?.zip(before).map(|(a, b)| a - b);
        if used.is_none_or(|used| used < STEP.as_secs_f64() / 10.0) {
            break;
        }
    }
    Ok(())
}

/// Calls once with each key.
pub fn fill(server: &Server, load: &Load) -> Result<()> {
    let keys = load.work.keys.into();
    let mut generator = Generator::connect(&load.unpaced(), &[server.addr])?;
    let results = generator.run(Order::Sequential, |sent, _| sent >= keys)?;
    let failed = results.count(Answer::Failed);
    ensure!(failed == 0, "{failed} of {keys} calls failed");
    Ok(())
}

/// A server's running totals.
pub struct Reading {
    cpu_seconds: Option<f64>,
    redis: RedisUsage,
    /// From the metrics, because Envoy's API does not say.
    degraded: f64,
}

impl Reading {
    pub async fn take(server: &Server) -> Result<Self> {
        let metrics = server.metrics().await;
        Ok(Self {
            degraded: metrics.map_or(0.0, |m| m.sum("rategate_degraded_total", &[])),
            cpu_seconds: server.cpu_seconds()?,
            redis: RedisUsage::of(&server.redis)?,
        })
    }
}
