//! What a client might try, to get round a limit.

use super::{BLOCK_ALL, Limit, NO_HEADER, behind_a_load_balancer, send, shipped_rules, with_rules};
use crate::support::Proxy;

const ADDRESS: Limit = ("address", 600, 60);
const ANONYMOUS: Limit = ("api-anonymous", 60, 3600);
const DEVICE: Limit = ("device", 100, 600);
const LOGIN: Limit = ("login", 5, 900);

pub async fn no_spelling_of_a_path_slips_past_its_limit(proxy: Proxy) {
    let (edge, _server) = with_rules(proxy, &shipped_rules()).await;
    edge.assert_held_to(LOGIN, |_| ("/login", NO_HEADER.into()))
        .await;
    for path in [
        "/login?next=/",
        "/login?next=/../about",
        "//login",
        "/./login",
        "/%6cogin",
        "/LOGIN",
        "/login/",
        "/login;id=1",
        "/login.json",
        "http://shop/login",
    ] {
        assert_eq!(edge.status_of(path).await, 429, "{path}");
    }
    // A proxy that does not resolve these for the application refuses them.
    for (path, [envoy, nginx, caddy, traefik]) in [
        ("/static/../login", [429, 400, 400, 429]),
        ("/static/%2e%2E/login", [429, 400, 400, 429]),
        ("/static/..;/login", [429, 400, 400, 404]),
        ("/static/%2e%2e;/login", [400, 400, 400, 404]),
        ("/%2e;/login", [400, 429, 429, 429]),
        ("/;x/login", [400; 4]),
        (r"/static\..\login", [429, 400, 400, 400]),
        ("/static/..%2flogin", [400; 4]),
        ("/static/..%5Clogin", [400; 4]),
        ("/static%2flogin", [400; 4]),
    ] {
        let expected = match proxy {
            Proxy::Envoy => envoy,
            Proxy::Nginx => nginx,
            Proxy::Caddy => caddy,
            Proxy::Traefik => traefik,
        };
        assert_eq!(edge.status_of(path).await, expected, "{path}");
    }
    let reply = edge.get("/login#x", NO_HEADER).await;
    match proxy {
        // That is another page, for the application too.
        Proxy::Caddy => assert_eq!(reply.body(), "/login%23x"),
        _ => assert_eq!(reply.status(), 400),
    }
    assert_eq!(edge.get("/loginhelp", NO_HEADER).await.status(), 200);
}

pub async fn a_forged_forwarding_header_does_not_change_the_address(proxy: Proxy) {
    let (edge, _server) = with_rules(proxy, &shipped_rules()).await;
    let forged = |n| ("/login", format!("x-forwarded-for: 203.0.113.{n}").into());
    edge.assert_held_to(LOGIN, forged).await;
}

pub async fn behind_a_load_balancer_each_ipv4_address_and_each_ipv6_network_has_one_bucket(
    proxy: Proxy,
) {
    let (edge, _server) = behind_a_load_balancer(proxy, &shipped_rules()).await;
    for client in [
        "2001:db8:0:1::N",
        "2001:db8:0:2:N::1",
        "203.0.113.1",
        "203.0.113.2",
    ] {
        // The balancer appends the true address to whatever the client sent.
        let forwarded = |n: u64| {
            let client = client.replace('N', &n.to_string());
            (
                "/login",
                format!("x-forwarded-for: 198.51.100.{n}, {client}").into(),
            )
        };
        edge.assert_held_to(LOGIN, forwarded).await;
    }
}

pub async fn without_a_user_header_the_lower_limit_applies(proxy: Proxy) {
    let (edge, server) = with_rules(proxy, &shipped_rules()).await;
    let paths = [
        "/api/orders",
        "/API/orders",
        "//api",
        "/%61pi/orders",
        "/api;v=1/orders",
    ];
    let anonymous = |n| (paths[n as usize % paths.len()], NO_HEADER.into());
    edge.assert_held_to(ANONYMOUS, anonymous).await;

    assert_eq!(
        edge.get("/api/orders", "x-user-id: ann").await.status(),
        200
    );
    assert_eq!(edge.get("/about", NO_HEADER).await.status(), 200);
    let metrics = server.metrics().await;
    assert_eq!(metrics.decisions("api-user", "allowed"), 1);
    let anonymous = metrics.decisions("api-anonymous", "allowed");
    assert_eq!(metrics.decisions("api-total", "allowed"), anonymous + 1);
}

pub async fn made_up_users_are_held_to_their_address(proxy: Proxy) {
    let (edge, _server) = with_rules(proxy, &shipped_rules()).await;
    let made_up = |n| ("/api/orders", format!("x-user-id: user-{n}").into());
    edge.assert_held_to(ADDRESS, made_up).await;
}

pub async fn a_header_that_is_not_utf8_is_limited_like_any_other(proxy: Proxy) {
    let (edge, _server) = with_rules(proxy, &shipped_rules()).await;
    edge.assert_held_to(DEVICE, |_| ("/", b"x-device-id: \xff\xe9".into()))
        .await;
    assert_eq!(edge.get("/", b"x-device-id: \xfe\xe9").await.status(), 200);
}

pub async fn the_application_serves_the_path_that_was_counted(proxy: Proxy) {
    let rules = "domain: edge\nrules: [{name: api, match: ['path=/api/*'], rate: 0}]";
    let (edge, _server) = with_rules(proxy, rules).await;
    for path in [
        "/api/x/../../about",
        "/api/%2e%2E/about",
        "/api/.%2e/about",
        "/api/..;/about",
        "/api/%2e.;x/about",
        r"/api/x\..\..\about",
    ] {
        let reply = edge.get(path, NO_HEADER).await;
        let is_refused = matches!(reply.status(), 400 | 404);
        assert!(
            is_refused || reply.body() == "/about",
            "{path}: {}",
            reply.0
        );
    }
}

pub async fn forged_forwarding_headers_change_no_entry(proxy: Proxy) {
    // Envoy is not set up to send the host.
    let host = if proxy == Proxy::Envoy {
        "path"
    } else {
        "host=shop"
    };
    let rules = |address: &str| {
        let terms = format!("method=POST, {host}, path=/login, remote_address={address}");
        format!("domain: edge\nrules: [{{name: exact, match: [{terms}], rate: 0}}]")
    };
    let forged = "x-forwarded-method: GET\r\nx-forwarded-host: other\r\nx-forwarded-uri: /about\r\n\
        x_forwarded_uri: /about\r\nx-real-ip: 198.51.100.1\r\nforwarded: for=198.51.100.1\r\n\
        x-forwarded-for: 198.51.100.1";
    let names = "connection: x-forwarded-method, x-forwarded-host, x-forwarded-uri";
    for (edge, _server) in [
        with_rules(proxy, &rules("127.0.0.1")).await,
        behind_a_load_balancer(proxy, &rules("203.0.113.1")).await,
    ] {
        for headers in [
            format!("{forged}, 203.0.113.1"),
            format!("{forged}\r\n{forged}\r\nx-forwarded-for: 203.0.113.1"),
        ] {
            assert_eq!(
                edge.post("/login", &headers, "").await.status(),
                429,
                "{headers}"
            );
            assert_eq!(
                edge.get("/login", &headers).await.status(),
                200,
                "{headers}"
            );
        }
        // A proxy drops the headers that `Connection` names. Envoy refuses to for these.
        let reply = edge
            .post(
                "/login",
                &format!("{names}\r\nx-forwarded-for: 203.0.113.1"),
                "",
            )
            .await;
        assert_eq!(
            reply.status(),
            if proxy == Proxy::Envoy { 400 } else { 429 }
        );
    }
}

/// The proxies let requests through while rategate is away, so nothing else may look like that.
pub async fn no_request_makes_rategate_seem_away(proxy: Proxy) {
    let (edge, _server) = with_rules(proxy, BLOCK_ALL).await;
    let long = |length| "x".repeat(length);
    let lines = |line: &str, count| vec![line; count].join("\r\n");
    let mut headers = vec![
        lines(&format!("x-other: {}", long(100)), 250),
        lines(&format!("x-user-id: {}", long(100)), 250),
        lines(&format!("x-forwarded-for: {}", long(100)), 250),
        "x-user-id: ann\r\nx-user-id: bob".into(),
        format!("x-user-id: \x01{}\r\nx-device-id: {0}", long(8000)),
        "x-user-id: {http.request.uri} $uri \"".into(),
        "x-forwarded-for: unknown".into(),
        "connection: upgrade\r\nupgrade: websocket".into(),
        "connection: upgrade, http2-settings\r\nupgrade: h2c\r\nhttp2-settings: AAMAAABk".into(),
        "connection: x-forwarded-for, x-forwarded-uri, host".into(),
        "grpc-timeout: 1n\r\nx-envoy-upstream-rq-timeout-ms: 1".into(),
        "rategate-status: 200".into(),
    ];
    let mut requests = vec![];
    for length in [8000, 30_000, 70_000, 900_000] {
        headers.extend(["x-user-id", "cookie"].map(|name| format!("{name}: {}", long(length))));
        // A proxy may write each quote as three bytes.
        requests.push((
            format!("GET /{}", "\"".repeat(length)),
            NO_HEADER.into(),
            String::new(),
        ));
        requests.push((
            format!("GET /?{}", long(length)),
            NO_HEADER.into(),
            String::new(),
        ));
        requests.push((
            "POST /".into(),
            format!("content-length: {length}"),
            long(length),
        ));
    }
    requests.extend(
        headers
            .into_iter()
            .map(|header| ("GET /".into(), header, String::new())),
    );
    for (start, header, body) in [
        (
            "POST /",
            "transfer-encoding: chunked",
            "1\r\nx\r\n0\r\n\r\n",
        ),
        ("POST /", "expect: 100-continue\r\ncontent-length: 1", "x"),
        ("GET /", "content-length: 1", "x"),
        ("HEAD /", NO_HEADER, ""),
        ("PURGE /", NO_HEADER, ""),
        ("GET /%zz", NO_HEADER, ""),
        ("GET /%00", NO_HEADER, ""),
        ("GET /.rategate", NO_HEADER, ""),
        ("GET /v1/auth", NO_HEADER, ""),
    ] {
        requests.push((start.into(), header.into(), body.into()));
    }
    for (start, header, body) in requests {
        let status = send(edge.port, &start, header.as_bytes(), &body)
            .await
            .status();
        assert!(status >= 400, "{status} for {start:.40} with {header:.40}");
        // Nor has it made the proxy give the replica up.
        assert_eq!(
            edge.status_of("/").await,
            429,
            "after {start:.40} with {header:.40}"
        );
    }
}
