//! Callers, as a running service looks them up.

mod files;
mod following;
mod set_ups;

use crate::support::{Builder, Postgres, Rategate, eventually, rategate, run};

const TOKEN: &str = "the-token-of-the-tests";
/// A call's limit tells its plan.
const RULES: &str = "
rules:
  - {name: orders, match: [route=orders, key], rate: 1, period: 1d}
  - {name: pro, overrides: orders, match: [plan=pro], rate: 20}
  - {name: gold, overrides: orders, match: [plan=gold], rate: 30}
";
const UNKNOWN: u64 = 1;
const PRO: u64 = 20;
const GOLD: u64 = 30;

fn on(url: &str, refresh_interval: &str) -> Builder {
    Rategate::builder()
        .rules(RULES)
        .env("RATEGATE_ADMIN_TOKEN", TOKEN)
        .args([
            "--database-url",
            url,
            "--refresh-interval",
            refresh_interval,
        ])
}

fn insert(key: &str, plan: &str) -> String {
    format!(
        "INSERT INTO rategate.callers (entry, value, adds) VALUES ('key', '{key}', '{{plan={plan}}}')"
    )
}

/// The keys `k1`, `k2` and so on.
fn insert_many(count: usize, plan: &str) -> String {
    format!(
        "INSERT INTO rategate.callers (entry, value, adds) \
         SELECT 'key', 'k' || n, '{{plan={plan}}}' FROM generate_series(1, {count}) AS n"
    )
}

async fn limit(server: &Rategate, key: &str) -> u64 {
    server.grpc.look("orders", key).await.limit
}

async fn wait_for(server: &Rategate, key: &str, wanted: u64) {
    eventually(&format!("{key} gets {wanted}"), async || {
        limit(server, key).await == wanted
    })
    .await;
}

async fn migrated(settings: &[&str]) -> Postgres {
    let postgres = Postgres::start_with(settings).await;
    let output = run(rategate(&["migrate", "--database-url", &postgres.url()])).await;
    assert_eq!(output.code, 0, "{output:?}");
    postgres
}

/// Runs a command line against the admin API, and gives all that it says with single spaces.
async fn cli(server: &Rategate, line: &str) -> String {
    let mut command = rategate(&line.split(' ').collect::<Vec<_>>());
    command.args(["--admin-addr", &server.admin_addr, "--admin-token", TOKEN]);
    let output = run(command).await;
    let said = output.stdout + &output.stderr;
    said.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Each kind of change that SQL can make, on a table that is empty before and after.
async fn assert_changes_reach(server: &Rategate, writer: &Postgres, setting: &str) {
    let hashed =
        "UPDATE rategate.callers SET value = 'sha256:' || upper(encode(sha256('cé'), 'hex'))";
    for (change, keys) in [
        (
            insert("ann", "pro").as_str(),
            [("ann", PRO), ("bob", UNKNOWN)],
        ),
        (
            "UPDATE rategate.callers SET adds = '{plan=gold}'",
            [("ann", GOLD), ("bob", UNKNOWN)],
        ),
        (
            "UPDATE rategate.callers SET value = 'bob'",
            [("bob", GOLD), ("ann", UNKNOWN)],
        ),
        (hashed, [("cé", GOLD), ("bob", UNKNOWN)]),
        (
            "UPDATE rategate.callers SET value = '10.0.0.0/8'",
            [("10.0.0.1", GOLD), ("cé", UNKNOWN)],
        ),
        (
            "DELETE FROM rategate.callers",
            [("10.0.0.1", UNKNOWN), ("cé", UNKNOWN)],
        ),
        (&insert("dé\\", "pro"), [("dé\\", PRO), ("ann", UNKNOWN)]),
        (
            "TRUNCATE rategate.callers",
            [("dé\\", UNKNOWN), ("ann", UNKNOWN)],
        ),
    ] {
        writer.execute(&format!("{setting}; {change}")).await;
        for (key, wanted) in keys {
            wait_for(server, key, wanted).await;
        }
    }
}
