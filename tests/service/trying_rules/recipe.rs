//! The manual's recipe for a stricter limit, with its commands read from the page.

use super::Desk;
use super::replay::line;
use crate::manual::{code_blocks, page, yaml_blocks};
use crate::support::{Postgres, Rategate, eventually};

pub const TOKEN: &str = "the-token-of-the-tests";

#[tokio::test]
async fn a_stricter_limit_is_tested_replayed_shadowed_enforced_and_rolled_back() {
    let page = page("trying-rules.md");
    let recipe = page.split_once("## Recipe").unwrap().1;
    let new = yaml_blocks(recipe).next().unwrap();
    let [try_out, shadow, enforce, roll_back] = Vec::from_iter(code_blocks(recipe, "sh\n"))
        .try_into()
        .unwrap();
    let log: String = (0..13)
        .map(|n| line(n, if n < 11 { 1 } else { 2 }, "/search"))
        .collect();
    let old = new.replace("  - {name: search-strict", "#");
    let mut desk = Desk::with(&[
        ("new.yaml", new),
        ("old.yaml", &old),
        ("access.log", &log),
        ("tests.yaml", "tests: []"),
    ]);
    let postgres = Postgres::start().await;
    let server = Rategate::builder()
        .postgres(&postgres)
        .env("RATEGATE_ADMIN_TOKEN", TOKEN)
        .start()
        .await;
    desk.variables = vec![
        ("RATEGATE_ADMIN_ADDR", server.admin_addr.clone()),
        ("RATEGATE_ADMIN_TOKEN", TOKEN.into()),
    ];
    let must = async |script: &str| {
        let output = desk.sh(script).await;
        assert_eq!(output.code, 0, "{script}: {output:?}");
        output.stdout
    };
    let wait_for = async |verdict: &str| {
        let explain = "rategate explain path=/search remote_address=192.0.2.9 --cost 4";
        eventually(verdict, async || {
            desk.sh(explain).await.stdout.contains(verdict)
        })
        .await;
    };
    let allowed_of_five = async |client: u8| {
        let check = format!(
            "rategate check web a --attr path=/search --attr remote_address=192.0.2.{client} --addr {}",
            server.grpc_addr
        );
        must(&format!(
            "for n in 1 2 3 4 5; do if {check} >&2; then echo; fi; done"
        ))
        .await
        .len()
    };

    must("rategate rules apply old.yaml").await;
    // Tests alone are not "no rules".
    assert_eq!(
        desk.sh("rategate rules apply tests.yaml --prune --all-domains")
            .await
            .code,
        2
    );
    let said = must(try_out).await;
    assert!(
        said.ends_with(code_blocks(recipe, "text\n").next().unwrap()),
        "{said}"
    );

    must(shadow).await;
    wait_for("would deny").await;
    assert_eq!(allowed_of_five(1).await, 5);
    let top = enforce.lines().next().unwrap();
    eventually("top names the caller", async || {
        must(top).await.contains("192.0.2.1")
    })
    .await;

    let said = must(enforce).await;
    assert!(said.contains("evision 3"), "{said}");
    wait_for("denies").await;
    assert_eq!(allowed_of_five(2).await, 3);

    must(roll_back).await;
    wait_for("would deny").await;
    assert_eq!(allowed_of_five(3).await, 5);
}
