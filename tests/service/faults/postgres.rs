//! Postgres's troubles touch no decision.

use std::time::Instant;

use super::{on, rounds, under_load};
use crate::support::{Postgres, Redis, eventually};

#[tokio::test]
async fn killed_and_frozen() {
    let (mut postgres, redis) = tokio::join!(Postgres::start(), Redis::start());
    let settings = on(&redis.url()).redis(&redis).postgres(&postgres);
    let load = under_load(&settings.args(["--refresh-interval", "100ms"])).await;
    let (start, replica) = (Instant::now(), &load.replicas[0]);
    let metric = async |name| replica.metrics().await.value(name);
    let insert =
        "INSERT INTO rategate.rules (name, match, rate) VALUES ('kept', '{route=kept}', 1)";
    postgres.execute(insert).await;
    replica.grpc.wait_for_rule("kept", "kept", 1).await;

    for round in 0..2 * rounds().end {
        let errors = metric("rategate_rules_refresh_errors_total").await;
        if round % 2 == 0 {
            postgres.kill()
        } else {
            postgres.freeze()
        }
        eventually("it is missed", async || {
            metric("rategate_rules_refresh_errors_total").await > errors
        })
        .await;
        let missed_at = jiff::Timestamp::now().as_duration().as_secs_f64();
        load.until_exact().await;
        assert_eq!(replica.grpc.look("kept", "ann").await.rule, "kept");
        assert_eq!(replica.probe("/readyz").await, Some(200));
        assert!(metric("rategate_rules_refreshed_timestamp_seconds").await < missed_at);

        if round % 2 == 0 {
            postgres.restart().await
        } else {
            postgres.thaw()
        }
        let rate = 2 + round % 7;
        postgres
            .execute(&format!("UPDATE rategate.rules SET rate = {rate}"))
            .await;
        for replica in &load.replicas {
            replica.grpc.wait_for_rule("kept", "kept", rate).await;
        }
    }
    assert!(load.since(start).iter().all(|record| !record.degraded));
    load.assert_sound(0).await;
}
