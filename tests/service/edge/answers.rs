//! What a client and the application get while all is well.

use futures_util::future::join_all;

use super::{Edge, NO_HEADER, port_for, settings, shipped_rules, with_rules};
use crate::support::{Postgres, Proxy, Redis, Relay};

pub async fn enforces_postgres_rules_over_two_replicas_and_one_redis(proxy: Proxy) {
    let (postgres, redis) = tokio::join!(Postgres::start(), Redis::start());
    let settings = settings().postgres(&postgres).redis(&redis);
    let replicas = [&settings.start().await, &settings.start().await];
    let edge = Edge::start(proxy, &replicas, &[]).await;
    postgres
        .execute(
            "INSERT INTO rategate.rules (domain, name, match, rate, period)
             VALUES ('edge', 'per-user', '{path=/api/orders,user}', 6, '1 day')",
        )
        .await;
    for replica in replicas {
        replica.wait_for_metric("rategate_rules_loaded", 1).await;
    }

    // Traefik cannot put them on an allowed response.
    let has_headers = |status| status == 429 || proxy != Proxy::Traefik;
    for remaining in (0..6).rev() {
        let reply = edge.get("/api/orders", "x-user-id: ann").await;
        assert_eq!(reply.status(), 200);
        assert_eq!(reply.body(), "/api/orders");
        if has_headers(200) {
            edge.assert_limit(&reply, ("per-user", 6, 86_400));
            assert_eq!(reply.header("x-ratelimit-remaining"), remaining.to_string());
        }
    }
    let reply = edge.get("/api/orders", "x-user-id: ann").await;
    assert_eq!(reply.status(), 429);
    assert_eq!(reply.header("x-ratelimit-remaining"), "0");
    if proxy == Proxy::Envoy {
        assert_eq!(
            reply.header("x-ratelimit-reset"),
            reply.header("retry-after")
        );
    }
    let wait: u32 = reply.header("retry-after").parse().unwrap();
    assert!(
        (14_340..=14_400).contains(&wait),
        "a token takes four hours, not {wait} s"
    );
    assert_eq!(
        edge.get("/api/orders", "x-user-id: bob").await.status(),
        200
    );

    // The marker arrives with the update, and shows that each replica has it.
    postgres
        .execute(
            "UPDATE rategate.rules SET rate = 8;
             INSERT INTO rategate.rules (name, match, rate) VALUES ('marker', '{marker}', 1)",
        )
        .await;
    for replica in replicas {
        replica.wait_for_metric("rategate_rules_loaded", 2).await;
    }
    for status in [200, 200, 429] {
        let reply = edge.get("/api/orders", "x-user-id: ann").await;
        assert_eq!(reply.status(), status);
        if has_headers(status) {
            edge.assert_limit(&reply, ("per-user", 8, 86_400));
        }
    }

    let metrics = [replicas[0].metrics().await, replicas[1].metrics().await];
    let counts = |result| metrics.each_ref().map(|m| m.decisions("per-user", result));
    assert_eq!(counts("allowed").iter().sum::<u64>(), 9);
    assert_eq!(counts("denied").iter().sum::<u64>(), 2);
    assert!(
        !counts("allowed").contains(&0),
        "one replica took every call"
    );
}

pub async fn a_body_reaches_the_application(proxy: Proxy) {
    let (edge, _server) = with_rules(proxy, &shipped_rules()).await;
    for (header, length) in [
        (NO_HEADER, 1000),
        ("expect: 100-continue", 1000),
        (NO_HEADER, 200_000),
    ] {
        let body = "x".repeat(length);
        let reply = edge.post("/upload?a=b", header, &body).await;
        assert_eq!(reply.status(), 200, "{header}");
        assert!(reply.body() == format!("/upload?a=b{body}"), "{header}");
    }
}

pub async fn keeps_its_connections_to_rategate(proxy: Proxy) {
    const CLIENTS: usize = 16;
    let rules = "domain: edge\nrules: [{name: shut, match: [path=/shut], rate: 0}]";
    let server = settings().rules(rules).start().await;
    let relay = Relay::to(&format!("127.0.0.1:{}", port_for(proxy, &server))).await;
    let port = relay.addr.rsplit(':').next().unwrap();
    let edge = Edge::on_ports(proxy, &[port], proxy.patience()).await;
    // In waves, between which the connections are idle.
    for wave in [("/", 200), ("/shut", 429)].repeat(15) {
        let statuses = join_all((0..CLIENTS).map(|_| edge.status_of(wave.0))).await;
        assert_eq!(statuses, [wave.1; CLIENTS]);
    }
    // Go dials a spare while it waits for a connection to come free.
    let connections = relay.accepted();
    assert!((1..=3 * CLIENTS).contains(&connections), "{connections}");
}
