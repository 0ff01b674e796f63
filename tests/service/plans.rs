//! `docs/plans.md`, run as it is written, through real Envoy.

use std::time::Duration;

use jiff::tz::TimeZone;
use jiff::{Span, Timestamp};
use serde_json::Value;

use crate::edge::Edge;
use crate::manual::{code_blocks, page, yaml_blocks};
use crate::support::{Postgres, Rategate, Redis, eventually, http, rategate, run};

struct Shop {
    page: String,
    replicas: [Rategate; 2],
    edge: Edge,
}

impl Shop {
    /// The page's command that starts so.
    fn command(&self, start: &str) -> &str {
        self.page
            .lines()
            .find(|line| line.starts_with(start))
            .unwrap()
    }

    async fn cli(&self, line: &str) -> String {
        let mut command = rategate(&Vec::from_iter(line.split(' ').skip(1)));
        command
            .env("RATEGATE_GRPC_ADDR", &self.replicas[0].grpc_addr)
            .env("RATEGATE_ADMIN_ADDR", &self.replicas[0].admin_addr)
            .env("RATEGATE_ADMIN_TOKEN", "t");
        let output = run(command).await;
        assert_eq!(output.code, 0, "{line}: {output:?}");
        output.stdout
    }

    /// The status of a request, and the limit that its headers name.
    async fn get(&self, key: &str) -> (u16, String) {
        let request = http()
            .build()
            .unwrap()
            .get(format!("http://127.0.0.1:{}/api/orders", self.edge.port));
        let response = request.header("x-api-key", key).send().await.unwrap();
        assert!(!format!("{:?}", response.headers()).contains(key));
        let limit = response.headers()["x-ratelimit-limit"].to_str().unwrap();
        (response.status().as_u16(), limit.to_owned())
    }

    /// One limit of the page's key, as a replica tells it.
    async fn usage(&self, replica: usize, rule: &str) -> Value {
        let body = self.command("curl").split('\'').nth(1).unwrap().to_owned();
        let url = format!("http://{}/v1/usage", self.replicas[replica].http_addr);
        let response = http().build().unwrap().post(url).body(body).send().await;
        let usage: Value = response.unwrap().json().await.unwrap();
        let mut limits = usage["limits"].as_array().unwrap().iter();
        limits
            .find(|limit| limit["rule"] == rule)
            .cloned()
            .unwrap_or_default()
    }
}

#[tokio::test]
async fn customers_are_held_to_their_plans_on_their_own_calendars() {
    let (postgres, redis) = tokio::join!(Postgres::start(), Redis::start());
    let settings = Rategate::builder().postgres(&postgres).redis(&redis).args([
        "--admin-token",
        "t",
        "--log-level",
        "debug",
    ]);
    let (page, replicas) = (
        page("plans.md"),
        [settings.start().await, settings.start().await],
    );
    let [action, rules] = Vec::from_iter(yaml_blocks(&page)).try_into().unwrap();
    let [tables, triggers] = Vec::from_iter(code_blocks(&page, "sql\n"))
        .try_into()
        .unwrap();

    // It must not be about to be midnight for the customer.
    let zone = ["Asia/Kathmandu", "America/St_Johns"].map(|name| TimeZone::get(name).unwrap());
    let zone = zone
        .into_iter()
        .find(|zone| zone.to_datetime(Timestamp::now()).hour() < 23)
        .unwrap();
    let (name, today) = (
        zone.iana_name().unwrap(),
        zone.to_datetime(Timestamp::now()).date(),
    );
    let midnight_after = |span: Span| {
        zone.to_timestamp((today + span).into())
            .unwrap()
            .to_string()
    };
    let add_key =
        |key: &str| format!("INSERT INTO api_keys VALUES (encode(sha256('{key}'), 'hex'), 42)");
    postgres.execute(tables).await;
    postgres
        .execute(&format!(
            "INSERT INTO customers VALUES (42, 'free', '{today}', '{name}')"
        ))
        .await;
    postgres.execute(&add_key("k_live_123")).await;
    postgres.execute(triggers).await;
    postgres.execute(&add_key("k_live_456")).await;

    let last_action = "                - request_headers: {header_name: x-device-id";
    let actions = format!("                {action}{last_action}");
    let ports = replicas.each_ref().map(Rategate::grpc_port);
    let edge = Edge::start_edited(&ports, &[(last_action, &actions)]).await;
    let file = postgres.dir.path().join("plans.yaml");
    std::fs::write(&file, rules).unwrap();
    let shop = Shop {
        page,
        replicas,
        edge,
    };
    shop.cli(&format!("rategate rules apply {}", file.display()))
        .await;
    for replica in &shop.replicas {
        replica.wait_for_metric("rategate_rules_loaded", 9).await;
        replica.wait_for_metric("rategate_callers_loaded", 2).await;
    }

    // Made-up keys share one free plan.
    let (mut passed, started) = (0, std::time::Instant::now());
    while shop.get(&format!("made-up-{passed}")).await.0 == 200 {
        passed += 1;
        assert!(Duration::from_millis(200) * passed <= Duration::from_secs(1) + started.elapsed());
    }
    assert!(passed >= 5);

    for key in ["k_live_123", "k_live_456", "k_live_123"] {
        assert_eq!(
            shop.get(key).await,
            (200, r#"5, 5;w=1;name="second""#.into())
        );
    }
    let (day, month) = (shop.usage(0, "day").await, shop.usage(1, "month").await);
    assert_eq!((&day["used"], &month["used"]), (&3.into(), &3.into()));
    assert_eq!(day["resets_at"], midnight_after(Span::new().days(1)));
    assert_eq!(month["resets_at"], midnight_after(Span::new().months(1)));

    for (plan, limit) in [("enterprise", 100_000_000), ("pro", 1_000_000)] {
        postgres
            .execute(&format!(
                "UPDATE customers SET plan = '{plan}' WHERE id = 42"
            ))
            .await;
        for replica in 0..2 {
            let month = async || shop.usage(replica, &format!("month-{plan}")).await;
            eventually("the plan is live", async || month().await["limit"] == limit).await;
            assert_eq!(month().await["used"], 3);
        }
    }
    assert_eq!(
        shop.get("k_live_456").await,
        (200, r#"100, 100;w=1;name="second-pro""#.into())
    );

    shop.cli(shop.command("rategate grant")).await;
    let month = shop.usage(1, "month-pro").await;
    assert_eq!(
        (&month["limit"], &month["remaining"]),
        (&1_010_000.into(), &1_009_996.into())
    );
    assert!(
        shop.cli(shop.command("rategate usage"))
            .await
            .contains("1010000")
    );

    let mut seen = shop.cli("rategate rules history --json").await;
    for replica in &shop.replicas {
        seen += &replica.process.log();
        seen.extend(replica.metrics().await.series().map(|(series, _)| series));
    }
    assert!(
        !seen.contains("k_live") && !seen.contains("made-up"),
        "{seen}"
    );

    postgres.execute("DELETE FROM customers").await;
    shop.replicas[0]
        .wait_for_metric("rategate_callers_loaded", 0)
        .await;
}
