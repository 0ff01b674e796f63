//! Long lists: people get a page and a count, and programs get everything.

use std::process::Command;

use tempfile::NamedTempFile;

use super::{Site, TOKEN, assert_has, with_admin};
use crate::support::{PROGRAM, must_succeed};

/// util-linux's `script` gives the command a terminal.
fn in_a_terminal(site: &Site, line: &str) -> String {
    let address = &site.server.admin_addr;
    let line = format!("'{PROGRAM}' {line} --admin-addr {address} --admin-token {TOKEN}");
    must_succeed(Command::new("script").args(["-qc", &line, "/dev/null"]))
}

#[tokio::test]
async fn people_get_a_page_of_rules_and_programs_get_them_all() {
    let (site, file) = (
        Site::start(with_admin()).await,
        NamedTempFile::new().unwrap(),
    );
    let rules = (0..120).map(|n| format!("- {{name: rule-{n}, match: [k{n}], rate: 1}}\n"));
    std::fs::write(&file, format!("rules:\n{}", String::from_iter(rules))).unwrap();
    let path = file.path().display();
    let count = |text: &str| text.matches("rule-").count();

    let diff = format!("rules diff {path}");
    assert_eq!(count(&in_a_terminal(&site, &diff)), 50);
    assert_eq!(count(&site.try_cli(&diff).await.stdout), 120);
    let dry_run = format!("rules apply {path} --dry-run");
    assert_eq!(
        count(&site.cli(&format!("{dry_run} --limit all")).await),
        120
    );
    assert_eq!(
        site.json(&dry_run).await["changes"]
            .as_array()
            .unwrap()
            .len(),
        120
    );
    let applied = site.try_cli(&format!("rules apply {path}")).await;
    assert_eq!(count(&applied.stdout), 50);
    assert_has(&applied.stdout, &["120 changes, as revision 1."]);
    assert_has(&applied.stderr, &["Showing 50 of 120 changes; --limit all"]);

    let page = in_a_terminal(&site, "rules list");
    assert_eq!(count(&page), 50);
    assert_has(&page, &["Showing 50 of 120 rules"]);
    assert_eq!(count(&in_a_terminal(&site, "rules list --json")), 120);
    assert_eq!(count(&site.cli("rules list").await), 120);
    assert_eq!(count(&site.cli("rules list --limit 7").await), 7);
    assert_eq!(count(&site.cli("rules rollback 1").await), 50);
}
