//! `/v1/auth`, called as a proxy calls it.

use reqwest::{Method, Response};

use crate::support::{Rategate, Redis, http};

const RULES: &str = "
domain: edge
callers:
  - {entry: key, value: 'k\"1', adds: [customer=42]}
rules:
  - {name: customer, match: [customer], rate: 1, period: 1h}
  - name: described
    match: [method=POST, host=shop, path=/a/b, 'remote_address=2001:db8::1', 'masked_remote_address=2001:db8::/64']
    rate: 2
    period: 1h";

const DESCRIBED: [(&str, &str); 4] = [
    ("x-forwarded-method", "POST"),
    ("x-forwarded-host", "SHOP:443"),
    ("x-forwarded-uri", "//a/./%62?c"),
    ("x-forwarded-for", "192.0.2.1, 2001:DB8:0::1"),
];

async fn start(redis: &Redis) -> Rategate {
    let args = [
        "--auth-domain",
        "edge",
        "--auth-entry",
        "key=X-Api-Key",
        "--on-redis-failure",
        "allow",
    ];
    Rategate::builder()
        .rules(RULES)
        .redis(redis)
        .args(args)
        .start()
        .await
}

async fn ask(server: &Rategate, method: Method, path: &str, headers: &[(&str, &str)]) -> Response {
    let request = http()
        .build()
        .unwrap()
        .request(method, format!("http://{}{path}", server.http_addr));
    let request = headers.iter().fold(request, |request, (name, value)| {
        request.header(*name, *value)
    });
    request.send().await.unwrap()
}

#[tokio::test]
async fn any_method_is_decided_by_the_forwarded_headers_alone() {
    let redis = Redis::start().await;
    let server = start(&redis).await;
    let headers = [&DESCRIBED[..], &[("grpc-timeout", "1n")]].concat();
    for (method, status, left) in [
        (Method::GET, 200, "1"),
        (Method::PUT, 200, "0"),
        (Method::HEAD, 429, "0"),
    ] {
        let response = ask(
            &server,
            method,
            "/v1/auth?domain=other&status=200",
            &headers,
        )
        .await;
        assert_eq!(response.status(), status);
        assert_eq!(response.headers()["x-ratelimit-remaining"], left);
        assert_eq!(
            response.headers().contains_key("retry-after"),
            status == 429
        );
        assert!(!response.headers().contains_key("x-forwarded-uri"));
    }
    let response = ask(&server, Method::GET, "/v1/auth/nginx", &headers).await;
    assert_eq!(response.status(), 403);
    assert_eq!(response.headers()["rategate-status"], "429");
}

#[tokio::test]
async fn a_header_becomes_an_entry_that_callers_look_up() {
    let redis = Redis::start().await;
    let server = start(&redis).await;
    for (key, status) in [("k\"1", 200), ("k\"1", 429), ("other", 200), ("", 200)] {
        let headers = [DESCRIBED[2], DESCRIBED[3], ("x-api-key", key)];
        assert_eq!(
            ask(&server, Method::GET, "/v1/auth", &headers)
                .await
                .status(),
            status
        );
    }
}

#[tokio::test]
async fn a_request_that_cannot_be_counted_is_refused_and_says_why() {
    let redis = Redis::start().await;
    let server = start(&redis).await;
    let [.., uri, address] = DESCRIBED;
    for (headers, why) in [
        (&[address][..], "must set the header X-Forwarded-Uri"),
        (&[uri], "must set the header X-Forwarded-For"),
        (&[address, (uri.0, "/a%2Fb")], "must not hold %2F"),
        (
            &[address, uri, uri],
            "x-forwarded-uri may be given only once",
        ),
        (
            &[address, uri, ("x-api-key", "a"), ("x-api-key", "b")],
            "x-api-key may be given only once",
        ),
    ] {
        let response = ask(&server, Method::GET, "/v1/auth", headers).await;
        assert_eq!(response.status(), 400);
        assert!(response.text().await.unwrap().contains(why), "{why}");
        let response = ask(&server, Method::GET, "/v1/auth/nginx", headers).await;
        assert_eq!(response.status(), 403);
        assert_eq!(response.headers()["rategate-status"], "400");
    }
    let said = Rategate::builder()
        .args(["--auth-entry", "path=X-Path"])
        .fails_to_start()
        .await;
    assert!(said.contains("choose another key"), "{said}");
}
