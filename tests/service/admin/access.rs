//! Who gets in at the admin port.

use reqwest::Method;
use serde_json::Value;

use super::{Site, TOKEN, cli};
use crate::support::{Pki, Rategate, get, http};

#[tokio::test]
async fn without_a_token_the_port_stays_closed() {
    let server = Rategate::builder().start().await;
    let refused = get(&format!("http://{}/", server.admin_addr)).await;
    assert!(refused.unwrap_err().is_connect());
}

#[tokio::test]
async fn an_empty_token_stops_the_start() {
    let builder = Rategate::builder().args(["--admin-token", " "]);
    assert!(builder.fails_to_start().await.contains("bad --admin-token"));
}

#[tokio::test]
async fn the_token_can_come_from_a_file_and_travel_over_tls() {
    let (pki, file) = (Pki::new(), tempfile::NamedTempFile::new().unwrap());
    let identity = pki.issue("admin");
    std::fs::write(&file, format!("{TOKEN}\n")).unwrap();
    let server = Rategate::builder()
        .env("RATEGATE_ADMIN_TOKEN_FILE", file.path())
        .args(["--admin-tls-cert", &identity.cert])
        .args(["--admin-tls-key", &identity.key]);
    let server = server.start().await;

    assert_eq!(
        cli(&server, &["status", "--admin-tls-ca", &pki.ca])
            .await
            .code,
        0
    );
    assert_eq!(cli(&server, &["status"]).await.code, 2);
    assert!(!server.process.log().contains(TOKEN));
}

#[tokio::test]
async fn no_token_a_wrong_one_or_another_site_reads_and_changes_nothing() {
    let site = Site::shop().await;
    let (_, description) = site.api(Method::GET, "openapi.json", Value::Null).await;
    let client = http().build().unwrap();
    for (path, methods) in description["paths"].as_object().unwrap() {
        for method in methods.as_object().unwrap().keys() {
            let url = format!("http://{}{path}?name=orders", site.server.admin_addr);
            let request = || client.request(method.to_uppercase().parse().unwrap(), &url);
            let from = |site| request().bearer_auth(TOKEN).header("sec-fetch-site", site);
            for (request, status) in [
                (request(), 401),
                (request().bearer_auth(&TOKEN[1..]), 401),
                (request().header("cookie", format!("token={TOKEN}")), 401),
                (from("cross-site"), 403),
                (from("same-site"), 403),
            ] {
                let response = request.send().await.unwrap();
                assert_eq!(response.status(), status, "{method} {path}");
                assert!(
                    !response
                        .headers()
                        .contains_key("access-control-allow-origin")
                );
                assert!(!response.text().await.unwrap().contains("orders"));
            }
        }
    }
    assert_eq!(
        site.json("rules history").await["revisions"]
            .as_array()
            .unwrap()
            .len(),
        1
    );
}
