//! What a limit adds to a request through real Envoy. Envoy shares the limiter's core, as a sidecar
//! would; the application, a second Envoy, shares the load's.

use std::net::SocketAddr;

use anyhow::Result;
use serde_json::{Value, json};

use super::{ON_REDIS, peers_on_redis};
use crate::lab::{Case, Lab};
use crate::load::{Load, Work};
use crate::server::{Server, loopback};
use crate::support::{Envoy, free_port};
use crate::table::{P50, RATE, Target};

const TYPES: &str = "type.googleapis.com/envoy.extensions";

pub async fn envoy(lab: &Lab) -> Result<()> {
    let app_port = free_port();
    let says_ok = json!({"match": {"prefix": "/"}, "direct_response": {"status": 200}});
    let _app = Envoy::start(&bootstrap(app_port, says_ok, None, &[])).await;
    let app = loopback(app_port);

    let load = Load::full(&Work::http_get(lab.size(10_000)));
    let ours = lab.on_redis(lab.settings()).await?;
    let mut limiters = vec![Case::new(ON_REDIS, &ours, load.clone())];
    limiters.extend(peers_on_redis(lab, &load));
    let mut cases = vec![Case::new(
        "No filter",
        &start_proxy(lab, app, None).await?,
        load.clone(),
    )];
    for limiter in limiters {
        let proxy = start_proxy(lab, app, Some(limiter.server.addr)).await?;
        cases.push(Case {
            server: limiter.server.behind(proxy),
            ..limiter
        });
    }

    let title = "Through Envoy: 10,000 keys, 256 connections (with no filter, the server is Envoy)";
    let rows = lab.compare(title, &cases).await?.rows;
    rows[1].versus(&rows[0], RATE, Target::None);
    for peer in &rows[2..] {
        rows[1].versus(peer, RATE, Target::AtLeast(1.0));
    }

    for case in &mut cases {
        case.load = load.clone().spread(1, 1);
    }
    let rows = lab
        .compare("Through Envoy, one request at a time", &cases)
        .await?
        .rows;
    for row in &rows[1..] {
        let added = row
            .median(P50)
            .zip(rows[0].median(P50))
            .map(|(with, without)| with - without);
        Target::None.report(&format!("Added to the median, µs, {}", row.name), added);
    }
    for peer in &rows[2..] {
        rows[1].versus(peer, P50, Target::AtMost(1.0));
    }
    Ok(())
}

async fn start_proxy(lab: &Lab, app: SocketAddr, limiter: Option<SocketAddr>) -> Result<Server> {
    let by_user = json!({"request_headers": {"header_name": "x-user", "descriptor_key": "user"}});
    let route = json!({
        "match": {"prefix": "/"},
        "route": {"cluster": "app", "rate_limits": [{"actions": [by_user]}]},
    });
    let mut clusters = vec![cluster("app", app, "http_protocol_options")];
    clusters.extend(limiter.map(|addr| cluster("limiter", addr, "http2_protocol_options")));
    // Failing closed, so that a call that fails is seen to.
    let filter = limiter.map(|_| {
        json!({"name": "limit", "typed_config": {
            "@type": format!("{TYPES}.filters.http.ratelimit.v3.RateLimit"),
            "domain": "bench",
            "timeout": "10s",
            "failure_mode_deny": true,
            "rate_limit_service": {
                "transport_api_version": "V3",
                "grpc_service": {"envoy_grpc": {"cluster_name": "limiter"}},
            },
        }})
    });
    let port = free_port();
    let config = bootstrap(port, route, filter, &clusters);
    let envoy = lab.cores.on_server(Envoy::start(&config)).await?;
    Ok(Server::other(port, envoy.process.pid(), envoy))
}

fn bootstrap(port: u16, route: Value, filter: Option<Value>, clusters: &[Value]) -> String {
    let router = json!({
        "name": "router",
        "typed_config": {"@type": format!("{TYPES}.filters.http.router.v3.Router")},
    });
    let manager = json!({
        "@type": format!("{TYPES}.filters.network.http_connection_manager.v3.HttpConnectionManager"),
        "stat_prefix": "bench",
        "route_config": {"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": [route]}]},
        "http_filters": filter.into_iter().chain([router]).collect::<Value>(),
    });
    let listener = json!({
        "address": address(loopback(port)),
        "filter_chains": [{"filters": [{"name": "http", "typed_config": manager}]}],
    });
    json!({"static_resources": {"listeners": [listener], "clusters": clusters}}).to_string()
}

fn cluster(name: &str, addr: SocketAddr, protocol: &str) -> Value {
    let endpoints = json!([{"lb_endpoints": [{"endpoint": {"address": address(addr)}}]}]);
    json!({
        "name": name,
        "load_assignment": {"cluster_name": name, "endpoints": endpoints},
        "typed_extension_protocol_options": {
            "envoy.extensions.upstreams.http.v3.HttpProtocolOptions": {
                "@type": format!("{TYPES}.upstreams.http.v3.HttpProtocolOptions"),
                "explicit_http_config": {protocol: {}},
            },
        },
    })
}

fn address(addr: SocketAddr) -> Value {
    json!({"socket_address": {"address": addr.ip(), "port_value": addr.port()}})
}
