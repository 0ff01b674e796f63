//! Sends a load, and collects its answers.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::pool::Pool;
use super::results::Results;
use super::shape::{Load, Pace};
use super::work::Order;
use crate::poller::Poller;

/// The longest wait for any answer.
const SILENCE: Duration = Duration::from_secs(15);
/// How often writes that did not fit are tried again. Under a deadline that is done, and late calls are
/// reset, every twentieth of it.
const SWEEP: Duration = Duration::from_millis(20);
/// Scheduled calls fall due on multiples of this, which bounds the cost of waking for them. It grows
/// above 20,000 calls a second, to 500 µs at 200,000, or the generator would starve Redis of their core.
const GRAIN_MICROS: u64 = 50;

pub struct Generator {
    load: Load,
    pools: Vec<Pool>,
    poller: Poller,
}

impl Generator {
    /// Deals the load's connections among `replicas`.
    pub fn connect(load: &Load, replicas: &[SocketAddr]) -> Result<Self> {
        let poller = Poller::new()?;
        let addrs = (0..).zip(replicas.iter().cycle().take(load.connections));
        let pools = addrs.map(|(index, &addr)| Pool::open(index, addr, load, &poller));
        Ok(Self {
            load: load.clone(),
            pools: pools.collect::<Result<_>>()?,
            poller,
        })
    }

    /// Sends until `enough(calls made, time at which the next is due)`, then awaits every answer.
    pub fn run(&mut self, order: Order, enough: impl Fn(u64, Duration) -> bool) -> Result<Results> {
        let Self {
            load,
            pools,
            poller,
        } = self;
        let (mut results, mut calls) = (Results::within(load.deadline), 0);
        let (mut random, mut request) = (fastrand::Rng::new(), Vec::new());
        let (mut ready, mut scratch) = (Vec::new(), vec![0; 1 << 16]);
        let mut awake: Vec<usize> = (0..pools.len()).collect();
        let start = Instant::now();
        let sweep = load.deadline.map_or(SWEEP, |deadline| deadline / 20);
        let (mut next_sweep, mut last_heard) = (start + sweep, start);
        let due = |call: u64, now: Instant| match load.pace {
            Pace::ClosedLoop { .. } => now,
            Pace::Schedule { per_second } => {
                let micros = (call as f64 * 1e6 / per_second) as u64;
                let grain = GRAIN_MICROS.max(per_second as u64 / 400);
                start + Duration::from_micros(micros - micros % grain)
            }
        };
        let mut send = |pool: &mut Pool, poller: &Poller, call, due| -> Result<bool> {
            let Some(connection) = pool.with_room(poller)? else {
                return Ok(false);
            };
            load.work.write(order, call, &mut random, &mut request);
            connection.send(&request, due);
            Ok(true)
        };
        loop {
            let (now, mut wake) = (Instant::now(), next_sweep);
            if let Pace::Schedule { .. } = load.pace {
                while let due = due(calls, now)
                    && !enough(calls, due - start)
                {
                    if due > now {
                        wake = wake.min(due);
                        break;
                    }
                    let index = calls as usize % pools.len();
                    if load.deadline.is_some_and(|deadline| now > due + deadline) {
                        results.skip(due);
                    } else if send(&mut pools[index], poller, calls, due)? {
                        awake.push(index);
                    } else if load.deadline.is_some() {
                        results.miss(due);
                    } else {
                        break;
                    }
                    calls += 1;
                }
            }
            for index in awake.drain(..) {
                if let Pace::ClosedLoop { .. } = load.pace {
                    let now = Instant::now();
                    while !enough(calls, now - start)
                        && send(&mut pools[index], poller, calls, now)?
                    {
                        calls += 1;
                    }
                }
                pools[index].flush()?;
            }
            if results.calls() == calls && enough(calls, due(calls, now) - start) {
                // The wait for the last calls to expire would understate a schedule's rates.
                let end = load.deadline.map_or_else(Instant::now, |_| due(calls, now));
                return Ok(results.finish(end - start));
            }

            poller.wait(Some(wake), &mut ready)?;
            let now = Instant::now();
            for &token in &ready {
                let index = Pool::index_of(token);
                pools[index].receive(token, &mut scratch, &mut results)?;
                awake.push(index);
                last_heard = now;
            }
            if now >= next_sweep {
                ensure!(
                    now - last_heard < SILENCE,
                    "the server has stopped answering"
                );
                if let Some(deadline) = load.deadline {
                    for pool in &mut *pools {
                        pool.give_up(now - deadline, &mut results);
                    }
                }
                awake.extend(0..pools.len());
                next_sweep = now + sweep;
            }
        }
    }
}
