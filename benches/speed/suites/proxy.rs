//! What a limit adds to a request through real Envoy. Envoy shares the limiter's core, as a sidecar
//! would; the application, a second Envoy, shares the load's.

use std::net::SocketAddr;

use anyhow::Result;
use serde_json::json;

use super::cases::{ON_REDIS, peers_on_redis};
use crate::lab::{Case, Lab};
use crate::load::{Load, Work};
use crate::server::Server;
use crate::support::Bootstrap;
use crate::table::{P50, RATE, Target};

pub async fn envoy(lab: &Lab) -> Result<()> {
    let says_ok = json!({"match": {"prefix": "/"}, "direct_response": {"status": 200}});
    let (app, _app) = Bootstrap::new(json!([says_ok])).start().await;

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
    let rows = lab.compare(title, &cases).await?;
    rows[1].versus(&rows[0], RATE, Target::None);
    for peer in &rows[2..] {
        rows[1].versus(peer, RATE, Target::AtLeast(1.0));
    }

    for case in &mut cases {
        case.load = load.clone().spread(1, 1);
    }
    let rows = lab
        .compare("Through Envoy, one request at a time", &cases)
        .await?;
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

async fn start_proxy(lab: &Lab, app: u16, limiter: Option<SocketAddr>) -> Result<Server> {
    let by_user = json!({"request_headers": {"header_name": "x-user", "descriptor_key": "user"}});
    let route = json!({"cluster": "app", "rate_limits": [{"actions": [by_user]}]});
    let mut config = Bootstrap::new(json!([{"match": {"prefix": "/"}, "route": route}])).app(app);
    if let Some(limiter) = limiter {
        config = config.limiter("bench", limiter, None);
    }
    let (port, envoy) = lab.cores.on_server(config.start()).await?;
    Ok(Server::other(port, envoy.process.pid(), envoy))
}
