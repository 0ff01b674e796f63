//! What each proxy does when rategate does not answer. With one replica, the timeouts are as shipped.

use super::{BLOCK_ALL, Edge, NO_HEADER, port_for, send, settings};
use crate::support::{Proxy, eventually, free_port};

async fn until_it_answers(edge: &Edge, status: u16) {
    let what = format!("the proxy answers {status}");
    eventually(&what, async || edge.status_of("/").await == status).await;
}

async fn assert_passes(edge: &Edge) {
    let reply = edge.post("/orders?a=b", NO_HEADER, "+body").await;
    assert_eq!((reply.status(), reply.body()), (200, "/orders?a=b+body"));
}

pub async fn lets_requests_through_while_rategate_is_away(proxy: Proxy) {
    let mut server = settings().rules(BLOCK_ALL).start().await;
    let edge = Edge::on_ports(proxy, &[port_for(proxy, &server)], &[]).await;
    until_it_answers(&edge, 429).await;

    server.process.freeze();
    assert_passes(&edge).await;
    server.process.thaw();
    until_it_answers(&edge, 429).await;

    server.process.kill();
    if proxy == Proxy::Traefik {
        // It answers 502 until its health check fails.
        until_it_answers(&edge, 200).await;
    }
    assert_passes(&edge).await;
    server.restart().await;
    until_it_answers(&edge, 429).await;

    // A replica that cannot reach its rules answers 503.
    let database = format!("postgres://nobody@127.0.0.1:{}/rules", free_port());
    let waiting = settings().args(["--database-url", &database]).spawn();
    eventually("it listens", async || {
        waiting.probe("/healthz").await == Some(200)
    })
    .await;
    assert_passes(&Edge::on_ports(proxy, &[port_for(proxy, &waiting)], &[]).await).await;
}

pub async fn can_refuse_requests_while_rategate_is_away(proxy: Proxy) {
    let fail_closed = match proxy {
        Proxy::Envoy => ("failure_mode_deny: false", "failure_mode_deny: true"),
        Proxy::Nginx => ("error_page 502 503 504 = @rategate_away;", ""),
        Proxy::Caddy => ("\tvars if_away pass\n", ""),
        Proxy::Traefik => ("[rategate-away, ", "["),
    };
    let mut server = settings().rules("rules: []").start().await;
    let edge = Edge::on_ports(proxy, &[port_for(proxy, &server)], &[fail_closed]).await;
    until_it_answers(&edge, 200).await;
    server.process.freeze();
    assert!((500..=504).contains(&edge.status_of("/").await));
    server.process.kill();
    assert!((500..=504).contains(&edge.status_of("/").await));
}

pub async fn goes_on_limiting_when_one_of_two_replicas_is_killed(proxy: Proxy) {
    let settings = settings().rules(BLOCK_ALL);
    let (mut lost, kept) = (settings.start().await, settings.start().await);
    let edge = Edge::start(proxy, &[&lost, &kept], &[]).await;
    for n in 0..40 {
        if n == 10 {
            lost.process.kill();
        }
        assert_eq!(edge.status_of("/").await, 429, "request {n}");
    }
}

pub async fn does_not_hide_that_the_application_is_away(proxy: Proxy) {
    let server = settings().rules("rules: []").start().await;
    let replicas = [port_for(proxy, &server)];
    let running = proxy.start(free_port(), &replicas, proxy.patience()).await;
    let reply = send(running.port, "GET /", NO_HEADER.as_bytes(), "").await;
    assert!(matches!(reply.status(), 502 | 503), "{}", reply.0);
}
