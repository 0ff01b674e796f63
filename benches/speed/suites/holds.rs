//! What a check with its settlement costs, beside a plain call.

use anyhow::Result;

use crate::lab::{Case, Lab};
use crate::load::{KEY, Load, Work};
use crate::table::{REDIS_CPU, Row, SERVER_CPU, Target};

const RULES: &str = "
domain: holds
rules:
  - {name: tokens, match: [user], rate: 1000000, period: 1d, burst: 1000000000}
  - {name: slots, match: [stream], rate: 1000000, period: 10m, algorithm: concurrency}";

pub async fn holds(lab: &Lab) -> Result<()> {
    let keys = lab.size(100_000);
    let held = |descriptor: String, lead| Work::held("holds", &descriptor, keys, lab.size(lead));
    let on_one = |entry, lead| held(format!("{entry}=one,rategate.hold={KEY}"), lead);
    let works = [
        (
            "Plain calls",
            Work::envoy("holds", &[format!("user={KEY}")], keys),
        ),
        (
            "An estimate on each of 100,000 buckets",
            held(format!("user={KEY},rategate.hold=h"), 1_000),
        ),
        (
            "A slot in each of 100,000 buckets",
            held(format!("stream={KEY},rategate.hold=h"), 1_000),
        ),
        ("One bucket with 3 estimates", on_one("user", 3)),
        ("One bucket with 10,000 estimates", on_one("user", 10_000)),
        ("One bucket with 3 slots", on_one("stream", 3)),
        ("One bucket with 10,000 slots", on_one("stream", 10_000)),
    ];
    let mut cases = Vec::new();
    for (name, work) in works {
        let server = lab.on_redis(lab.settings().rules(RULES)).await?;
        cases.push(Case::new(name, &server, Load::full(&work)));
    }
    let rows = lab
        .compare("Holds, with a check and a settlement as two calls", &cases)
        .await?;
    let cost = |row: &Row| Some(row.median(SERVER_CPU)? + row.median(REDIS_CPU)?);
    for row in &rows[1..] {
        let ratio = cost(row)
            .zip(cost(&rows[0]))
            .map(|(held, plain)| 2.0 * held / plain);
        Target::AtMost(2.5).report(
            &format!("{}: CPU of both ÷ a plain call's", row.name),
            ratio,
        );
    }
    Ok(())
}
