//! Leases never pass the limit, and deny little that would have fitted.

use tokio::task::JoinSet;

use super::*;

/// What happened, on Redis's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Reset,
    Admitted {
        cost: u64,
        from_lease: bool,
    },
    /// The rate was edited, and calls under the old one may be on their way.
    Edit,
    /// They have all arrived.
    Rate(u64),
}

async fn admission(replica: Replica, charge: Charge, asked_at: Micros) -> Option<(Micros, Event)> {
    let (time, from_lease) = match replica.call(&[charge]).await.remove(0) {
        Answer::Counted(outcome) if outcome.fits() => (outcome.now, false),
        Answer::Local(Some(outcome)) if outcome.fits() => (asked_at, true),
        _ => return None,
    };
    let cost = charge.cost;
    Some((time, Event::Admitted { cost, from_lease }))
}

/// Twenty seconds of five replicas, with every kind of trouble.
async fn troubled_run(seed: u64, algorithm: Algorithm) -> Vec<(Micros, Event)> {
    let (redis, mut rng) = (Redis::new(seed), Rng::with_seed(!seed));
    redis.state.lock().faults = [[0.0, 0.01, 0.1][rng.usize(..3)]; 3];
    redis.state.lock().distance = [1, 10][rng.usize(..2)];
    let lease = ["100ms", "1s", "10s"][rng.usize(..3)];
    let mut charge = take(algorithm, 300, "1s", lease);
    let mut replicas: Vec<_> = (0..5).map(|_| (redis.replica(), 0.0)).collect();
    let (mut events, mut calls) = (vec![(0, Event::Rate(300))], JoinSet::new());
    for _ in 0..20_000 {
        let now = redis.now();
        // Demand is mostly under the limit, so that large leases are out when a surge comes.
        for (replica, demand) in &mut replicas {
            if rng.f64() < 0.002 + *demand / 400.0 {
                *demand = [0.0, 0.0, 0.0, 0.01, 0.03, 0.03, 0.06, 0.06, 0.2, 20.0][rng.usize(..10)];
            }
            for _ in 0..(*demand + rng.f64()) as u32 {
                let cost = [1, 1, 1, 7][rng.usize(..4)];
                calls.spawn(admission(replica.clone(), Charge { cost, ..charge }, now));
            }
        }
        match rng.u32(..12_000) {
            0..4 => {
                let (crashed, _) = &mut replicas[rng.usize(..5)];
                std::mem::replace(crashed, redis.replica())
                    .is_cut
                    .store(true, Relaxed);
            }
            4..6 => {
                redis.settle(&[Charge::refill(charge.bucket)]);
                events.push((now, Event::Reset));
            }
            6..8 => {
                let rate = [40, 300, 1_000][rng.usize(..3)];
                charge = take(algorithm, rate, "1s", lease);
                events.retain(|&(time, _)| time <= now);
                events.extend([(now, Event::Edit), (now + 50_000, Event::Rate(rate))]);
            }
            _ => {}
        }
        sleep(MILLISECOND).await;
    }
    events.extend(calls.join_all().await.into_iter().flatten());
    events.sort();
    events
}

/// A token bucket admits `burst + rate × T` in every span `T` exactly if an ideal bucket that is
/// given the same admissions never overflows. A window admits its rate.
fn check_the_limit(algorithm: Algorithm, events: &[(Micros, Event)], seed: u64) {
    const SECOND: u64 = 1_000_000;
    // In millionths of a token.
    let (mut rate, mut level, mut since) = (None, 0, 0);
    let mut reset_at = 0;
    for &(time, event) in events {
        match (event, rate) {
            // It may have come before the reset or after it.
            (Event::Admitted { .. }, _) if time == reset_at => {}
            (Event::Admitted { cost, .. }, Some(rate)) => {
                level = match algorithm {
                    Algorithm::TokenBucket => {
                        u64::saturating_sub(level, u64::saturating_mul(time - since, rate))
                    }
                    _ if time / SECOND == since / SECOND => level,
                    _ => 0,
                };
                (level, since) = (level + cost * SECOND, time);
                assert!(
                    level <= rate * SECOND,
                    "{algorithm}, seed {seed}: {level} of {rate} at {time}"
                );
            }
            (Event::Admitted { .. }, None) => {}
            (Event::Reset, _) => (level, reset_at) = (0, time),
            (Event::Edit, _) => rate = None,
            (Event::Rate(new), _) => (rate, level) = (Some(new), 0),
        }
    }
}

/// `tests/soak` runs more seeds.
#[tokio::test(start_paused = true)]
async fn no_trouble_lets_leases_pass_the_limit() {
    let seeds = std::env::var("SOAK_SEEDS").map_or(12, |seeds| seeds.parse().unwrap());
    let mut leased = 0;
    for (seed, algorithm) in (0..seeds).zip(ALGORITHMS.into_iter().cycle()) {
        let events = troubled_run(seed, algorithm).await;
        check_the_limit(algorithm, &events, seed);
        let from_lease = |(_, event): &&_| {
            matches!(
                event,
                Event::Admitted {
                    from_lease: true,
                    ..
                }
            )
        };
        leased += events.iter().filter(from_lease).count() as u64;
    }
    assert!(leased > 500 * seeds, "leases admitted only {leased}");
}

/// Run with `--nocapture` for the figures in docs/performance.md.
#[tokio::test(start_paused = true)]
async fn under_steady_demand_leases_deny_under_1_percent_of_what_fits() {
    for algorithm in ALGORITHMS {
        for demand in [0.5, 0.95, 1.1, 2.0] {
            let (redis, exact, mut rng) = (Redis::new(1), Redis::new(1), Rng::with_seed(2));
            let charge = take(algorithm, 1_000, "1s", "1s");
            let replicas = [0.5, 0.3, 0.15, 0.05].map(|share| (redis.replica(), share * demand));
            let (mut calls, mut fitting) = (JoinSet::new(), 0);
            for _ in 0..30_000 {
                for (replica, each_millisecond) in &replicas {
                    // Four draws a millisecond make arrivals nearly as uneven as Poisson's.
                    for _ in (0..4).filter(|_| rng.f64() < each_millisecond / 4.0) {
                        calls.spawn(admission(replica.clone(), charge, 0));
                        fitting += usize::from(exact.settle(&[charge])[0].fits());
                    }
                }
                sleep(MILLISECOND).await;
            }
            let admitted = calls.join_all().await.into_iter().flatten().count();
            let denied = 100.0 * fitting.saturating_sub(admitted) as f64 / fitting as f64;
            println!(
                "{algorithm}, demand {demand}: {denied:.2}% denied; {} trips for {fitting}",
                redis.calls()
            );
            assert!(denied < 1.0, "{algorithm}, demand {demand}: {denied}%");
        }
    }
}
