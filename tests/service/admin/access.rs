//! Who gets in at the admin port.

use super::{TOKEN, with_admin};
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

    let ca = reqwest::Certificate::from_pem(&std::fs::read(&pki.ca).unwrap()).unwrap();
    let client = http().tls_certs_only([ca]).build().unwrap();
    let request = client.get(format!("https://{}/api/v1/status", server.admin_addr));
    let response = request.bearer_auth(TOKEN).send().await.unwrap();
    assert_eq!(response.status(), 200);
    assert!(!server.process.log().contains(TOKEN));
}

#[tokio::test]
async fn a_wrong_token_or_another_site_is_refused() {
    let server = with_admin().start().await;
    let client = http().build().unwrap();
    let request = || client.get(format!("http://{}/api/v1/status", server.admin_addr));
    let from = |site| request().bearer_auth(TOKEN).header("sec-fetch-site", site);
    for (request, status) in [
        (request(), 401),
        (request().bearer_auth(&TOKEN[1..]), 401),
        (from("cross-site"), 403),
        (from("same-origin"), 200),
    ] {
        assert_eq!(request.send().await.unwrap().status(), status);
    }
}
