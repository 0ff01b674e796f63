//! Large rule sets: matching in them, and reloading them.

use std::fs;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::lab::{Case, Lab, Reading};
use crate::load::{KEY, Load, Work};
use crate::support::PATIENCE;
use crate::table::{RATE, Row, Table, Target, USUAL, median, number};

/// Each takes some seconds.
const MAX_RELOADS: u32 = 5;

/// Rules that differ in one term. A call matches one of them, and has a bucket for its user.
pub struct RuleSet {
    name: &'static str,
    size: u32,
    /// Rule `n`'s terms, as YAML, and entries that it matches.
    nth: fn(u32) -> (String, String),
    per: &'static str,
}

const TEN: RuleSet = RuleSet {
    name: "10 rules",
    size: 10,
    nth: exact,
    per: "user",
};
pub const LARGE: [RuleSet; 3] = [
    RuleSet {
        name: "100,000 rules",
        size: 100_000,
        nth: exact,
        per: "user",
    },
    RuleSet {
        name: "10,000 CIDRs",
        size: 10_000,
        nth: cidr,
        per: "user",
    },
    RuleSet {
        name: "1,000 patterns",
        size: 1_000,
        nth: pattern,
        per: "user",
    },
];
/// What costs a call more than a plain term does.
const DERIVED: [RuleSet; 3] = [
    RuleSet {
        name: "10,000 lists, each with a negation",
        size: 10_000,
        nth: list_and_negation,
        per: "user",
    },
    RuleSet {
        name: "1,000 templates",
        size: 1_000,
        nth: template,
        per: "user, id",
    },
    RuleSet {
        name: "10 rules, by lower() and network()",
        size: 10,
        nth: with_address,
        per: "lower(user), network(address)",
    },
];

fn exact(n: u32) -> (String, String) {
    (format!("tenant=t{n}"), format!("tenant=t{n}"))
}

/// Blocks of several lengths that do not overlap.
fn cidr(n: u32) -> (String, String) {
    let first = Ipv4Addr::new(10, 0, 0, 0).to_bits() + (n << 8);
    let [block, host] = [first, first + 3].map(Ipv4Addr::from_bits);
    (
        format!("address in {block}/{}", 24 + n % 5),
        format!("address={host}"),
    )
}

/// Wildcards and regular expressions in turn.
fn pattern(n: u32) -> (String, String) {
    let term = match n % 2 {
        0 => format!("path=/shop{n}/*/items"),
        _ => format!("'path~/shop{n}/v[0-9]+/(items|orders)'"),
    };
    (term, format!("path=/shop{n}/v2/items"))
}

fn list_and_negation(n: u32) -> (String, String) {
    (
        format!("'tenant in [s{n}, t{n}]', role != staff{n}"),
        format!("tenant=t{n},role=guest"),
    )
}

fn template(n: u32) -> (String, String) {
    (
        format!("'path like /shop{n}/{{id}}/items'"),
        format!("path=/shop{n}/42/items"),
    )
}

fn with_address(n: u32) -> (String, String) {
    let (term, entry) = exact(n);
    (term, format!("{entry},address=2001:db8:{n}::1"))
}

impl RuleSet {
    pub fn yaml(&self, lab: &Lab) -> String {
        let rules = (0..lab.size(self.size)).map(|n| {
            let (term, _) = (self.nth)(n);
            format!(
                "- {{name: r{}-{n}, match: [{term}, user], per: [{}], \
                 rate: 100, period: 1d, burst: 100000}}\n",
                self.size, self.per
            )
        });
        rules.collect()
    }

    fn load(&self, lab: &Lab) -> Load {
        let calls =
            (0..lab.size(self.size)).map(|n| vec![format!("{},user={KEY}", (self.nth)(n).1)]);
        Load::full(&Work::envoy_varied("default", calls, lab.size(100_000)))
    }
}

pub async fn many(lab: &Lab) -> Result<()> {
    let mut cases = Vec::new();
    for set in [TEN].iter().chain(&LARGE).chain(&DERIVED) {
        let settings = lab.settings().rules(&format!("rules:\n{}", set.yaml(lab)));
        cases.push(Case::new(
            set.name,
            &lab.on_redis(settings).await?,
            set.load(lab),
        ));
    }
    let rows = lab.compare("Many rules", &cases).await?;
    for row in &rows[1..] {
        row.versus(&rows[0], RATE, Target::AtLeast(0.85));
    }
    Ok(())
}

/// All three large sets in one file, replaced once a round. The load goes on until the new rules
/// answer, and for a round's length after that, while the old ones are freed.
pub async fn reload(lab: &Lab) -> Result<()> {
    let rules: String = LARGE.iter().map(|set| set.yaml(lab)).collect();
    let edition =
        |n| format!("rules:\n- {{name: edition-{n}, match: [route=edition], rate: 1}}\n{rules}");
    let dir = TempDir::new()?;
    let (path, draft) = (dir.path().join("rules.yaml"), dir.path().join("draft"));
    fs::write(&path, edition(0))?;
    let server = lab
        .on_redis(lab.settings().env("RATEGATE_RULES", &path))
        .await?;
    let grpc = &server.rategate.as_ref().context("not rategate")?.grpc;

    let full = Case::new("Top rate", &server, LARGE[0].load(lab));
    let rate = lab.rate(&full, lab.options.seconds).await? / 4.0;
    let case = Case::new("No reload", &server, full.load.per_second(rate));
    let (mut steady, mut reloading) = (Row::new(&case.name), Row::new("Reloading"));
    let mut reload_seconds = Vec::new();
    println!("\n## Reloading 111,000 rules, at a quarter of the top rate\n");
    for n in 1..=lab.options.rounds.min(MAX_RELOADS) {
        steady
            .rounds
            .push(lab.round(&case, lab.options.seconds).await?);

        fs::write(&draft, edition(n))?;
        let (mut generator, order) = (case.connect()?, case.order);
        let before = Reading::take(&server).await?;
        // The load stops when the other handle is gone, be it by an error.
        let running = Arc::new(());
        let handle = Arc::downgrade(&running);
        let load = tokio::task::spawn_blocking(move || {
            generator.run(order, |_, _| handle.strong_count() == 0)
        });
        let start = Instant::now();
        fs::rename(&draft, &path)?;
        while grpc.check("edition", "any").await.rule != format!("edition-{n}") {
            ensure!(
                start.elapsed() < 2 * PATIENCE,
                "the rules were not reloaded"
            );
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        reload_seconds.push(start.elapsed().as_secs_f64());
        tokio::time::sleep(lab.options.seconds).await;
        drop(running);
        let results = load.await??;
        reloading
            .rounds
            .push(lab.conclude(&case, &before, &results).await?);
    }

    let rows = [steady, reloading];
    Table::new(&rows, &USUAL).print();
    for (row, target) in rows.iter().zip([Target::None, Target::AtMost(0.0)]) {
        let rounds = || row.rounds.iter().flatten();
        let slowest = rounds()
            .map(|round| round.slowest / 1e3)
            .fold(0.0, f64::max);
        let what = format!(
            "{}, calls over 20 ms in all rounds (slowest {} ms)",
            row.name,
            number(slowest)
        );
        target.report(&what, rounds().map(|round| round.late).reduce(|a, b| a + b));
    }
    Target::None.report("Seconds until the new rules answer", median(reload_seconds));
    Ok(())
}
