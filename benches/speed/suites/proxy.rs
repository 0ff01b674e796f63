//! What a limit adds to a request through a real proxy. The proxy shares the limiter's core, as a
//! sidecar would; the application, an Envoy, shares the load's.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use serde_json::json;

use super::cases::{ON_REDIS, peers_on_redis};
use crate::lab::{Case, Lab};
use crate::load::{Load, Work};
use crate::server::Server;
use crate::support::{Bootstrap, Envoy, Proxy};
use crate::table::{P50, RATE, Row, Target};

pub async fn envoy(lab: &Lab) -> Result<()> {
    let (app, _app) = start_app().await;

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
        report_added_time(row, &rows[0]);
    }
    for peer in &rows[2..] {
        rows[1].versus(peer, P50, Target::AtMost(1.0));
    }
    Ok(())
}

/// Each proxy on its configuration in `deploy/`, with and without the call to us.
pub async fn forward_auth(lab: &Lab) -> Result<()> {
    let (app, _app) = start_app().await;
    let flags = ["--auth-domain", "bench", "--auth-entry", "user=X-User-Id"];
    let ours = lab.on_redis(lab.settings().args(flags)).await?;
    let replica = ours.rategate.as_ref().context("it is not rategate")?;
    // Caddy keeps no more idle connections than this to an application.
    let load = Load::full(&Work::http_get(lab.size(10_000))).spread(32, 32);

    let mut cases = Vec::new();
    for (name, proxy, no_call) in [
        ("nginx", Proxy::Nginx, ("auth_request /.rategate;", "")),
        (
            "Caddy",
            Proxy::Caddy,
            ("\t\treverse_proxy 127", "\t\treverse_proxy /never 127"),
        ),
        ("Traefik", Proxy::Traefik, ("middlewares: [rategate]", "")),
    ] {
        let start = async |further: &[_]| {
            let (replicas, edits) = ([replica.http_port()], [proxy.patience(), further].concat());
            let running = lab
                .cores
                .on_server(proxy.start(app, &replicas, &edits))
                .await?;
            anyhow::Ok(Server::other(running.port, running.pid, running))
        };
        let (alone, asking) = (start(&[no_call]).await?, ours.behind(start(&[]).await?));
        cases.push(Case::new(format!("{name} alone"), &alone, load.clone()));
        cases.push(Case::new(
            format!("{name}, {ON_REDIS}"),
            &asking,
            load.clone(),
        ));
    }

    let title =
        "Through other proxies: 10,000 keys, 32 connections (alone, the server is the proxy)";
    for [alone, asking] in lab.compare(title, &cases).await?.as_chunks().0 {
        asking.versus(alone, RATE, Target::None);
    }
    for case in &mut cases {
        case.load = load.clone().spread(1, 1);
    }
    let title = "Through other proxies, one request at a time";
    for [alone, asking] in lab.compare(title, &cases).await?.as_chunks().0 {
        report_added_time(asking, alone);
    }
    Ok(())
}

fn report_added_time(with: &Row, without: &Row) {
    let medians = with.median(P50).zip(without.median(P50));
    let added = medians.map(|(with, without)| with - without);
    Target::None.report(&format!("Added to the median, µs, {}", with.name), added);
}

async fn start_app() -> (u16, Envoy) {
    let says_ok = json!({"match": {"prefix": "/"}, "direct_response": {"status": 200}});
    Bootstrap::new(json!([says_ok])).start().await
}

async fn start_proxy(lab: &Lab, app: u16, limiter: Option<SocketAddr>) -> Result<Server> {
    let by_user =
        json!({"request_headers": {"header_name": "x-user-id", "descriptor_key": "user"}});
    let route = json!({"cluster": "app", "rate_limits": [{"actions": [by_user]}]});
    let mut config = Bootstrap::new(json!([{"match": {"prefix": "/"}, "route": route}])).app(app);
    if let Some(limiter) = limiter {
        config = config.limiter("bench", limiter, None);
    }
    let (port, envoy) = lab.cores.on_server(config.start()).await?;
    Ok(Server::other(port, envoy.process.pid(), envoy))
}
