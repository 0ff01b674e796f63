//! What each role may do, and whose name the history has.

use std::collections::BTreeSet;

use reqwest::Method;
use serde_json::{Value, json};

use super::users::UsersFile;
use super::{Site, TOKEN, assert_has, with_admin};
use crate::support::http;

const ROLES: [&str; 3] = ["viewer", "support", "editor"];

/// Every route, and the least role that it answers.
const ROUTES: &[(&str, &str)] = &[
    ("GET whoami", "viewer"),
    ("GET status", "viewer"),
    ("GET traffic", "viewer"),
    ("GET top", "viewer"),
    ("POST top", "viewer"),
    ("GET unmatched", "viewer"),
    ("GET rules", "viewer"),
    ("GET rule", "viewer"),
    ("POST preview", "viewer"),
    ("GET export", "viewer"),
    ("GET history", "viewer"),
    ("POST explain", "viewer"),
    ("POST events", "viewer"),
    ("POST reset", "support"),
    ("POST grant", "support"),
    ("PUT rule", "editor"),
    ("DELETE rule", "editor"),
    ("POST apply", "editor"),
    ("POST rollback", "editor"),
    ("POST callers/set", "editor"),
    ("POST callers/delete", "editor"),
    ("POST callers/import", "editor"),
    ("GET callers/import", "editor"),
    ("POST callers/get", "editor"),
    ("POST callers/list", "editor"),
    ("GET callers/export", "editor"),
];

async fn ask(site: &Site, route: &str, token: &str) -> (u16, String) {
    let (method, path) = route.split_once(' ').unwrap();
    let url = format!("http://{}/api/v1/{path}", site.server.admin_addr);
    let request = http()
        .build()
        .unwrap()
        .request(method.parse().unwrap(), url);
    let response = request.bearer_auth(token).send().await.unwrap();
    (response.status().as_u16(), response.text().await.unwrap())
}

#[tokio::test]
async fn every_route_answers_its_role_and_those_above_and_refuses_the_others() {
    let (users, mut holders) = (UsersFile::new(), vec![(2, TOKEN.to_owned())]);
    for (rank, role) in ROLES.iter().enumerate() {
        holders.push((rank, users.add(&format!("user-{rank}"), role).await));
    }
    let site = Site::start(users.give_to(with_admin())).await;

    let (_, description) = site.api(Method::GET, "openapi.json", Value::Null).await;
    let mut described = BTreeSet::new();
    for (path, methods) in description["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap() {
            let route = format!("{} {}", method.to_uppercase(), &path["/api/v1/".len()..]);
            described.insert((route, operation["security"][0]["token"][0].as_str()));
        }
    }
    let listed = ROUTES
        .iter()
        .map(|&(route, role)| (route.to_owned(), Some(role)));
    assert_eq!(described, listed.collect(), "ROUTES must list every route");

    for (route, needed) in ROUTES.iter().chain(&[("GET openapi.json", "viewer")]) {
        for (rank, token) in &holders {
            let (status, body) = ask(&site, route, token).await;
            if ROLES[..=*rank].contains(needed) {
                assert!(matches!(status, 200 | 400), "{route}: {status} {body}");
            } else {
                assert_eq!(status, 403, "{route} as {}", ROLES[*rank]);
                assert_has(&body, &[&format!("needs the role {needed}")]);
            }
        }
    }
    assert_eq!(
        ask(&site, "HEAD callers/export", &holders[1].1).await.0,
        403
    );

    let whoami = async |token| ask(&site, "GET whoami", token).await.1;
    assert_eq!(whoami(TOKEN).await, r#"{"name":null,"role":"editor"}"#);
    assert_eq!(
        whoami(&holders[2].1).await,
        r#"{"name":"user-1","role":"support"}"#
    );
}

#[tokio::test]
async fn a_reading_route_takes_no_large_body() {
    let site = Site::start(with_admin()).await;
    let question = json!({"entries": vec![""; 700_000]});
    let (status, answer) = site.api(Method::POST, "explain", question).await;
    assert_eq!(status, 400);
    assert_has(answer["error"].as_str().unwrap(), &["length limit"]);
}

#[tokio::test]
async fn a_user_is_the_author_whatever_they_claim() {
    let users = UsersFile::new();
    let ann = users.add("ann", "editor").await;
    let site = Site::start(users.give_to(with_admin())).await;
    let file = tempfile::Builder::new().suffix(".yaml").tempfile().unwrap();
    std::fs::write(&file, "rules: [{name: b, match: [key], rate: 1}]").unwrap();
    let apply = format!("apply {}", file.path().display());
    for edit in [
        "set a --match key --rate 5",
        "delete a",
        "rollback 2",
        &apply,
    ] {
        site.cli(&format!("rules {edit} --author cto --admin-token {ann}"))
            .await;
    }
    site.cli("rules delete a --author cto").await;
    let history = site.json("rules history").await;
    let authors = history["revisions"].as_array().unwrap().iter();
    let authors = Value::from_iter(authors.map(|revision| revision["author"].clone()));
    assert_eq!(authors, json!(["cto", "ann", "ann", "ann", "ann"]));
}

#[tokio::test]
async fn the_refusal_of_a_large_upload_gives_its_reason() {
    let users = UsersFile::new();
    let bob = users.add("bob", "support").await;
    let server = users.give_to(with_admin()).start().await;
    let url = format!("http://{}/api/v1/callers/import", server.admin_addr);
    let upload = http().build().unwrap().post(url).body(vec![b'x'; 20 << 20]);
    let refusal = upload.bearer_auth(bob).send().await.unwrap().text().await;
    assert_has(
        &refusal.unwrap(),
        &["needs the role editor, and bob has the role support"],
    );
}
