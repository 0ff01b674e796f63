//! The load that a fleet of Envoys makes: many connections with a few calls each, a deadline, skewed
//! keys, and Redis a network away.

use std::fs;
use std::time::Duration;

use anyhow::Result;

use super::cases::{CEILING, DEADLINE, IN_MEMORY, ON_REDIS, callers, from_envoy, limited};
use crate::chart;
use crate::lab::{Case, Lab, Timing, settle};
use crate::launch::LEASE;
use crate::load::{Answer, Generator, Load, Order};
use crate::relay::DELAY;
use crate::server::Server;
use crate::table::{EXACT, P50, P99, RATE, REDIS_CPU, Row, Table, Target, number};

const CONNECTIONS: usize = 64;
const STEADY_RATE: f64 = 20_000.0;
/// A rate that every peer keeps.
const LOW_RATE: f64 = 2_000.0;
const LIMIT: u64 = 1000;

/// The first rows. Further builds follow, and then the peers.
const EMPTY: usize = 0;
const MEMORY: usize = 1;
const PLAIN: usize = 2;
const LEASED: usize = 3;

pub async fn production(lab: &Lab) -> Result<()> {
    let (short, long) = (lab.timing(3, 1), lab.timing(3, 4));
    println!(
        "\n## Production load\n\n{CONNECTIONS} connections, a deadline of {DEADLINE:?}, 10,000 keys by Zipf's law, a limit for each \
         caller and one for all, Redis {DELAY:?} away.\nCalls/s is the top rate answered in time. The next four columns are at \
         {} calls a second, from {} rounds of {:?}.\n",
        number(STEADY_RATE),
        long.rounds,
        long.length
    );
    let (mut cases, mut admitted) = (Vec::new(), Vec::new());
    for (name, server, is_gubernator) in servers(lab).await? {
        admitted.push(most_admitted(&server, is_gubernator).await?);
        cases.push(from_envoy(
            &name,
            &server,
            &callers(lab, is_gubernator),
            CONNECTIONS,
        ));
    }
    let top = lab.top_rates(&cases, short).await?;
    // A caller who calls every few seconds gets a lease only after some of them.
    cases[LEASED].lead_in = lab.options.seconds * 20;
    let keeps_up = |at: usize| top[at].median(RATE) >= Some(STEADY_RATE);
    let steady = paced(lab, &cases, keeps_up, STEADY_RATE, long).await?;
    Table::new(&top, &[RATE])
        .figures(&steady, &[P50, P99, EXACT, REDIS_CPU])
        .numbers("Admitted of 1,000", admitted.iter().copied())
        .print();
    for row in steady.iter().filter(|row| row.rounds.is_empty()) {
        println!(
            "- {} cannot keep {} calls a second",
            row.name,
            number(STEADY_RATE)
        );
    }

    let peers = cases.len() - lab.options.peers.len();
    top[LEASED].versus(&top[MEMORY], RATE, Target::AtLeast(0.9));
    steady[LEASED].versus(&steady[MEMORY], P50, Target::AtMost(1.5));
    steady[LEASED].versus(&steady[PLAIN], REDIS_CPU, Target::AtMost(0.33));
    for row in [PLAIN, LEASED] {
        Target::AtMost(LIMIT as f64).report(&format!("Admitted, {}", top[row].name), admitted[row]);
    }
    for build in LEASED + 1..peers {
        top[PLAIN].versus(&top[build], RATE, Target::AtLeast(1.0));
        steady[PLAIN].versus(&steady[build], P50, Target::AtMost(1.0));
        steady[LEASED].versus(&steady[build], REDIS_CPU, Target::AtMost(0.33));
    }
    for peer in &top[peers..] {
        top[LEASED].versus(peer, RATE, Target::AtLeast(2.0));
    }
    report_medians(&steady, peers);

    if steady
        .iter()
        .any(|row| row.median(EXACT).is_none_or(|percent| percent < 99.0))
    {
        println!("\n## The same at {} calls a second\n", number(LOW_RATE));
        cases[LEASED].lead_in = Duration::ZERO;
        let low = paced(lab, &cases, |_| true, LOW_RATE, lab.timing(5, 1)).await?;
        Table::new(&low, &[P50, P99, EXACT, REDIS_CPU]).print();
        report_medians(&low, peers);
    }
    if let Some(path) = &lab.options.chart {
        fs::write(path, chart::svg(&top))?;
    }
    Ok(())
}

/// Each row's name and server, and whether that is Gubernator.
async fn servers(lab: &Lab) -> Result<Vec<(String, Server, bool)>> {
    let distant = async |settings| lab.pair_on_distant_redis(settings).await;
    let mut servers = vec![
        (CEILING.into(), lab.ceiling().await?, false),
        (IN_MEMORY.into(), lab.pair(lab.settings()).await?, false),
        (ON_REDIS.into(), distant(lab.settings()).await?, false),
        (
            format!("{ON_REDIS}, leases of {LEASE}"),
            distant(lab.with_leases()).await?,
            false,
        ),
    ];
    for binary in &lab.options.binary[1..] {
        let server = distant(lab.settings().program(binary)).await?;
        servers.push((format!("{}, Redis", binary.display()), server, false));
    }
    let peers = lab.options.peers.iter();
    servers.extend(peers.map(|peer| (peer.name.clone(), Server::peer(peer), peer.is_gubernator)));
    Ok(servers)
}

/// A row for each case. That of a case that is not `able` has no rounds.
async fn paced(
    lab: &Lab,
    cases: &[Case],
    able: impl Fn(usize) -> bool,
    rate: f64,
    timing: Timing,
) -> Result<Vec<Row>> {
    let able: Vec<_> = (0..cases.len()).filter(|&at| able(at)).collect();
    let at_rate = |&at: &usize| cases[at].with_load(cases[at].load.clone().per_second(rate));
    let measured = lab
        .measure(&Vec::from_iter(able.iter().map(at_rate)), timing)
        .await?;
    let mut rows: Vec<_> = cases.iter().map(|case| Row::new(&case.name)).collect();
    for (at, row) in able.into_iter().zip(measured) {
        rows[at] = row;
    }
    Ok(rows)
}

/// Half of a peer's median is not asked of a server that is within a fifth of the empty handler's.
fn report_medians(rows: &[Row], peers: usize) {
    let ratio = rows[LEASED].versus(&rows[EMPTY], P50, Target::None);
    let target = match ratio {
        Some(..=1.2) => Target::None,
        _ => Target::AtMost(0.5),
    };
    for peer in rows[peers..].iter().filter(|peer| !peer.rounds.is_empty()) {
        rows[LEASED].versus(peer, P50, target);
    }
}

/// The worst of three floods on two replicas, each on a new key and of five times its limit. There is
/// no deadline, so that every admission is seen.
async fn most_admitted(server: &Server, is_gubernator: bool) -> Result<Option<f64>> {
    let Some(replica) = server.replica else {
        return Ok(None);
    };
    let mut most = 0;
    for _ in 0..3 {
        let limit = (
            format!("user={:x}", fastrand::u64(..)),
            LIMIT,
            Duration::from_hours(24),
        );
        let work = limited("thousand", &[limit], 1, is_gubernator);
        let load = Load::full(&work).spread(CONNECTIONS, CONNECTIONS);
        let mut generator = Generator::connect(&load, &[server.addr, replica])?;
        let results = generator.run(Order::Uniform, |calls, _| calls >= 5 * LIMIT)?;
        most = most.max(results.count(Answer::Allowed));
    }
    settle(server).await?;
    Ok(Some(most as f64))
}
