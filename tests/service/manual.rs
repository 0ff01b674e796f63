//! The manual says all there is, and what it shows works.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::{PROGRAM, Rategate, must_succeed, rategate, repo_path, run, tool};

pub fn page(name: &str) -> String {
    fs::read_to_string(repo_path("docs").join(name)).unwrap()
}

fn files_below(folder: &str, extension: &str) -> Vec<PathBuf> {
    let paths = walkdir::WalkDir::new(repo_path(folder))
        .into_iter()
        .map(|entry| entry.unwrap().into_path());
    paths
        .filter(|path| path.extension().is_some_and(|own| own == extension))
        .collect()
}

fn pages() -> impl Iterator<Item = (PathBuf, String)> {
    let paths = files_below("docs", "md")
        .into_iter()
        .chain(["README.md", "CHANGELOG.md"].map(repo_path));
    paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
}

pub fn yaml_blocks(page: &str) -> impl Iterator<Item = &str> {
    code_blocks(page, "yaml\n")
}

/// The fenced blocks that start with this text, less that text.
pub fn code_blocks<'a>(page: &'a str, start: &str) -> impl Iterator<Item = &'a str> {
    page.split("```")
        .skip(1)
        .step_by(2)
        .filter_map(move |block| block.strip_prefix(start))
}

/// A command's flags, and the commands below it.
async fn listed(command: &[&str]) -> [Vec<String>; 2] {
    let help = run(rategate(&[command, &["--help"]].concat())).await.stdout;
    let flags = help.lines().filter(|line| line.starts_with("      --"));
    let commands = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands = commands
        .take_while(|line| !line.starts_with("  help"))
        .filter(|line| !line.starts_with("   "));
    let first_word = |line: &str| line.split_whitespace().next().unwrap().to_owned();
    [
        flags.map(first_word).collect(),
        commands.map(first_word).collect(),
    ]
}

#[tokio::test]
async fn every_command_and_flag_is_documented() {
    let mut commands = vec![vec![]];
    let mut seen = 0;
    while let Some(command) = commands.pop() {
        let words: Vec<&str> = command.iter().map(String::as_str).collect();
        let serves = matches!(words[..], ["serve" | "ratelimit"]);
        let manual = page(if serves { "settings.md" } else { "admin.md" });
        assert!(serves || manual.contains(&words.join(" ")), "{words:?}");
        let [flags, below] = listed(&words).await;
        for flag in flags {
            assert!(
                [" ", "`", "]"]
                    .iter()
                    .any(|end| manual.contains(&format!("{flag}{end}"))),
                "{words:?} {flag}"
            );
            seen += 1;
        }
        commands.extend(
            below
                .into_iter()
                .map(|name| [command.clone(), vec![name]].concat()),
        );
    }
    assert!(seen > 200, "{seen}");
}

#[test]
fn every_metric_in_the_code_is_documented_and_no_other() {
    let names = |text: &str, quote: char| -> Vec<String> {
        let quoted = text
            .split(quote)
            .filter(|part| part.starts_with("rategate_") || part.starts_with("ratelimit_service_"));
        quoted
            .map(|part| part.split('{').next().unwrap().to_owned())
            .collect()
    };
    let code: String = files_below("src", "rs")
        .iter()
        .map(|path| fs::read_to_string(path).unwrap())
        .collect();
    let [mut in_code, mut documented] = [names(&code, '"'), names(&page("metrics.md"), '`')];
    // The channels on which Postgres announces changes.
    in_code.retain(|name| name != "rategate_rules" && name != "rategate_callers");
    for names in [&mut in_code, &mut documented] {
        names.sort();
        names.dedup();
    }
    assert_eq!(in_code, documented);
}

#[tokio::test]
async fn every_rule_file_that_is_shown_or_shipped_loads_without_a_warning() {
    let dir = tempfile::TempDir::new().unwrap();
    let mut paths = vec![repo_path("deploy/envoy/rules.yaml")];
    for (_, page) in pages() {
        for block in yaml_blocks(&page)
            .filter(|block| block.contains("rules:") || block.contains("descriptors:"))
        {
            paths.push(dir.path().join(format!("{}.yaml", paths.len())));
            fs::write(paths.last().unwrap(), block).unwrap();
        }
    }
    assert!(paths.len() > 5);
    for path in paths {
        let output = run(rategate(&[
            "rules",
            "validate",
            "--strict",
            path.to_str().unwrap(),
        ]))
        .await;
        assert_eq!(
            output.code,
            0,
            "{output:?}\n{}",
            fs::read_to_string(path).unwrap()
        );
    }
}

#[test]
fn every_link_leads_somewhere() {
    for (path, page) in pages() {
        let targets = page
            .split("](")
            .skip(1)
            .map(|rest| rest.split(')').next().unwrap());
        for target in targets.filter(|target| !target.contains("://")) {
            let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
            let file = if file.is_empty() {
                path.clone()
            } else {
                path.with_file_name(file)
            };
            assert!(file.exists(), "{}: {target}", path.display());
            let is_anchor = |line: &str| {
                let title = line
                    .trim_start_matches('#')
                    .trim()
                    .to_lowercase()
                    .replace(' ', "-");
                line.starts_with('#')
                    && title.replace(|c: char| !c.is_alphanumeric() && c != '-', "") == anchor
            };
            assert!(
                anchor.is_empty() || fs::read_to_string(&file).unwrap().lines().any(is_anchor),
                "{}: {target}",
                path.display()
            );
        }
    }
}

#[tokio::test]
async fn the_rust_and_python_examples_run() {
    let server = Rategate::builder()
        .args(["--default-limit", "3/1h"])
        .start()
        .await;
    // `cargo test` builds the examples too.
    let rust = || {
        must_succeed(
            Command::new(Path::new(PROGRAM).with_file_name("examples/check"))
                .arg(format!("http://{}", server.grpc_addr)),
        )
    };
    let python = || {
        must_succeed(
            tool("python3")
                .arg(repo_path("examples/check.py"))
                .arg(&server.http_addr),
        )
    };
    assert_eq!(
        [rust(), python(), rust()],
        [
            "allowed, 2 left\n",
            "allowed, 1 left\n",
            "allowed, 0 left\n"
        ]
    );
    assert!(rust().starts_with("denied, retry in ") && python().starts_with("denied, retry in "));
}

#[tokio::test]
async fn the_grpcurl_example_runs() {
    let server = Rategate::builder().start().await;
    let grpcurl = Path::new(tool("grpcurl").get_program())
        .parent()
        .unwrap()
        .to_owned();
    let said = must_succeed(
        Command::new(repo_path("examples/check.sh"))
            .arg(&server.grpc_addr)
            .env("PATH", grpcurl),
    );
    assert!(
        said.contains("\"allowed\": true") && said.contains("\"overallCode\": \"OK\""),
        "{said}"
    );
}
