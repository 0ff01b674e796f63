//! Requests through real Envoy, with descriptors as Istio's task and the gateways make them.

use rategate::proto::xds::{RateLimitConfig, RateLimitUnit};
use serde_json::{Value, json};

use super::xds::{client_of, node};
use super::{DropIn, Setup, start};
use crate::support::{Bootstrap, Envoy, Pki, XdsServer, eventually, http, start_app};

struct Gateway(
    u16,
    #[allow(dead_code, reason = "it runs until dropped")] Envoy,
);

impl Gateway {
    async fn start(server: &DropIn, domain: &str, rate_limits: Value, ca: Option<&str>) -> Self {
        let per_route = json!({
            "@type": "type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute",
            "rate_limits": rate_limits,
        });
        let route = json!({"match": {"prefix": "/"}, "route": {"cluster": "app"}, "typed_per_filter_config": {"limit": per_route}});
        let limiter = server.setup.addr("GRPC_PORT").parse().unwrap();
        let config = Bootstrap::new(json!([route]))
            .app(start_app().await)
            .limiter(domain, limiter, ca);
        let (port, envoy) = config.start().await;
        Self(port, envoy)
    }

    async fn get(&self, path: &str, headers: &[(&str, &str)]) -> reqwest::Response {
        let request = http()
            .build()
            .unwrap()
            .get(format!("http://127.0.0.1:{}{path}", self.0));
        headers
            .iter()
            .fold(request, |request, (name, value)| {
                request.header(*name, *value)
            })
            .send()
            .await
            .unwrap()
    }

    async fn statuses<const N: usize>(&self, path: &str, headers: &[(&str, &str)]) -> [u16; N] {
        let mut statuses = [0; N];
        for status in &mut statuses {
            *status = self.get(path, headers).await.status().as_u16();
        }
        statuses
    }
}

fn header(name: &str, key: &str) -> Value {
    json!({"request_headers": {"header_name": name, "descriptor_key": key}})
}

/// One page once a minute, an API twice a minute, and any other path a hundred times.
#[tokio::test]
async fn istios_task_limits_by_path_and_fails_closed() {
    let limit = |count| format!("rate_limit: {{unit: minute, requests_per_unit: {count}}}");
    let yaml = format!(
        "domain: ratelimit\ndescriptors:\n- {{key: PATH, value: /productpage, {}}}\n\
         - {{key: PATH, value: api, {}}}\n- {{key: PATH, {}}}",
        limit(1),
        limit(2),
        limit(100)
    );
    let mut server = Setup::new(&yaml).await.start().await;
    let is_api = json!({"name": ":path", "string_match": {"safe_regex": {"regex": "/api/v1/products/[1-9]{1,2}"}}});
    let as_api = json!({"header_value_match": {"descriptor_key": "PATH", "descriptor_value": "api", "headers": [is_api]}});
    let actions = json!([{"actions": [header(":path", "PATH")]}, {"actions": [as_api]}]);
    let gateway = Gateway::start(&server, "ratelimit", actions, None).await;

    eventually("the minute has time left", async || {
        jiff::Timestamp::now().as_second() % 60 < 52
    })
    .await;
    assert_eq!(gateway.statuses("/productpage", &[]).await, [200, 429]);
    assert_eq!(gateway.statuses("/api/v1/products/1", &[]).await, [200]);
    assert_eq!(
        gateway.statuses("/api/v1/products/2", &[]).await,
        [200, 429]
    );
    assert_eq!(
        gateway.get("/other", &[]).await.headers()["x-ratelimit-remaining"],
        "99"
    );

    server.setup.redis.process.kill();
    assert_eq!(gateway.statuses("/other", &[]).await, [500]);
}

#[tokio::test]
async fn envoy_gateways_policies_arrive_over_xds_and_are_asked_over_tls() {
    const DOMAIN: &str = "default/eg/http";
    const ROUTE: &str = "httproute/default/shop/rule/0/match/0/*";
    let pki = Pki::new();
    let (xds, identity) = (XdsServer::start(&pki), pki.issue("ratelimit"));
    let tls = format!(
        "GRPC_SERVER_USE_TLS=true GRPC_SERVER_TLS_CERT={} GRPC_SERVER_TLS_KEY={} GRPC_SERVER_TLS_CA_CERT={}",
        identity.cert, identity.key, pki.ca
    );
    let server = client_of(&xds, &pki).await.with(&tls).start().await;
    assert_eq!(server.get("PORT", "/healthcheck").await.0, 200);

    let limit = |count| Some((count, RateLimitUnit::Year));
    let rules = vec![
        node("rule-0-match-0", "", limit(2), vec![]),
        node("rule-1-match--1", "rule-1-match--1", limit(4), vec![]),
    ];
    let descriptors = vec![node(ROUTE, ROUTE, None, rules)];
    xds.publish(
        "1",
        &[RateLimitConfig {
            name: DOMAIN.into(),
            domain: DOMAIN.into(),
            descriptors,
        }],
    )
    .await;
    eventually("the policy loads", async || {
        !server.get("DEBUG_PORT", "/rlconfig").await.1.is_empty()
    })
    .await;

    let generic = |name| json!({"generic_key": {"descriptor_key": name, "descriptor_value": name}});
    let actions = json!([
        {"actions": [generic(ROUTE), header("x-user-id", "rule-0-match-0")]},
        {"actions": [generic(ROUTE), generic("rule-1-match--1")]},
    ]);
    let gateway = Gateway::start(&server, DOMAIN, actions, Some(&pki.ca)).await;
    assert_eq!(
        gateway.statuses("/", &[("x-user-id", "ann")]).await,
        [200, 200, 429, 429]
    );
    assert_eq!(gateway.statuses("/", &[("x-user-id", "bob")]).await, [200]);
    assert_eq!(gateway.statuses("/", &[]).await, [200, 429]);
}

#[tokio::test]
async fn llm_tokens_are_billed_after_the_response_even_past_what_is_left() {
    let server = start(" [{key: user, rate_limit: {unit: year, requests_per_unit: 100}}]").await;
    let by_user = [header("x-user-id", "user")];
    let actions = json!([
        {"actions": by_user, "hits_addend": {"number": 0}},
        {"actions": by_user, "hits_addend": {"format": "%REQ(x-tokens-used)%"}, "apply_on_stream_done": true},
    ]);
    let gateway = Gateway::start(&server, "d", actions, None).await;
    let billed = async || {
        server
            .metrics()
            .await
            .sum("ratelimit_service_rate_limit_total_hits", &[])
    };
    for (tokens, left_before, total) in [("60", "100", 60.0), ("250", "40", 310.0)] {
        let response = gateway
            .get("/chat", &[("x-user-id", "ann"), ("x-tokens-used", tokens)])
            .await;
        assert_eq!(response.status(), 200);
        assert_eq!(response.headers()["x-ratelimit-remaining"], left_before);
        response.bytes().await.unwrap();
        eventually("the tokens are billed", async || billed().await == total).await;
    }
    assert_eq!(
        gateway.statuses("/chat", &[("x-user-id", "ann")]).await,
        [429]
    );
    assert_eq!(
        gateway.statuses("/chat", &[("x-user-id", "bob")]).await,
        [200]
    );
}
