//! What a window on each customer's calendar costs, beside one in UTC.

use anyhow::Result;

use crate::lab::{Case, Lab};
use crate::load::{KEY, Load, Work};
use crate::table::{RATE, Target};

const RULES: &str = "
domain: windows
rules:
  - {name: utc, match: [rule=utc, user], rate: 1000000, period: 1d, algorithm: fixed_window}
  - {name: berlin, match: [rule=berlin, user], rate: 1000000, period: 1d, algorithm: fixed_window, time_zone: Europe/Berlin}
  - {name: own, match: [rule=own, user], rate: 1000000, period: 1 month, algorithm: fixed_window, time_zone: $zone, starts_at: $since}";

const ZONES: [&str; 4] = [
    "Europe/Berlin",
    "America/New_York",
    "Asia/Kolkata",
    "Australia/Sydney",
];

pub async fn windows(lab: &Lab) -> Result<()> {
    let (server, keys) = (
        lab.on_redis(lab.settings().rules(RULES)).await?,
        lab.size(100_000),
    );
    let case = |name, rule| {
        let customers = (0..1_000).map(|n| {
            let (zone, since) = (
                ZONES[n / 250],
                format!("2026-{:02}-{:02}", 1 + n / 25 % 10, 1 + n % 25),
            );
            vec![format!("rule={rule},user={KEY},zone={zone},since={since}")]
        });
        Case::new(
            name,
            &server,
            Load::full(&Work::envoy_varied("windows", customers, keys)),
        )
    };
    let cases = [
        case("A day in UTC", "utc"),
        case("A day in Berlin", "berlin"),
        case("A month on one of 1,000 calendars", "own"),
    ];
    let mut cases = Vec::from(cases);
    cases.push(Case::new(
        "A check by route and key",
        &server,
        Load::full(&Work::route_key("orders", keys)),
    ));
    cases.push(Case::new(
        "`GetUsage` of the same",
        &server,
        Load::full(&Work::usage("orders", keys)),
    ));
    let rows = lab.compare("Aligned windows and usage", &cases).await?;
    for (row, base) in [(1, 0), (2, 0), (4, 3)] {
        rows[row].versus(&rows[base], RATE, Target::None);
    }
    Ok(())
}
