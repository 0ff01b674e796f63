//! The recipes of the manual, with their rules read from the page.

use rategate::proto::v1::{ShouldRateLimitRequest, ShouldRateLimitResponse};

use crate::manual::yaml_blocks;
use crate::support::{Rategate, Redis, call, rategate, repo_path, run};

fn page() -> String {
    std::fs::read_to_string(repo_path("docs/recipes.md")).unwrap()
}

/// The page's commands that have this text.
fn commands<const N: usize>(text: &str) -> [String; N] {
    let is_wanted = |line: &&str| line.starts_with("rategate ") && line.contains(text);
    Vec::from_iter(page().lines().filter(is_wanted).map(String::from))
        .try_into()
        .unwrap()
}

struct Kitchen(
    Rategate,
    #[allow(dead_code, reason = "it runs until dropped")] Redis,
);

impl Kitchen {
    async fn with_recipe(rule: &str) -> Self {
        let page = page();
        Self::with_rules(
            yaml_blocks(&page)
                .find(|block| block.contains(rule))
                .unwrap(),
        )
        .await
    }

    async fn with_rules(rules: &str) -> Self {
        let redis = Redis::start().await;
        Self(
            Rategate::builder().rules(rules).redis(&redis).start().await,
            redis,
        )
    }

    /// Runs a command of the page, and says whether it succeeds.
    async fn run(&self, command: &str) -> bool {
        let words = command
            .split('#')
            .next()
            .unwrap()
            .split_whitespace()
            .skip(1);
        let words: Vec<_> = words.chain(["--addr", &self.0.grpc_addr]).collect();
        let output = run(rategate(&words)).await;
        assert!(output.code < 2, "{output:?}");
        output.code == 0
    }

    async fn ask(
        &self,
        call: ShouldRateLimitRequest,
        (name, value): (&str, &str),
    ) -> ShouldRateLimitResponse {
        let attributes = [(name.into(), value.into())].into();
        self.0
            .grpc
            .send(ShouldRateLimitRequest { attributes, ..call })
            .await
            .unwrap()
    }
}

fn costing(cost: u64, call: ShouldRateLimitRequest) -> ShouldRateLimitRequest {
    ShouldRateLimitRequest {
        cost: Some(cost),
        ..call
    }
}

#[tokio::test]
async fn plans_with_a_daily_quota_and_a_customer_override() {
    let kitchen = Kitchen::with_recipe("daily-pro").await;
    let ask = async |key, plan, cost| {
        let answer = kitchen
            .ask(costing(cost, call("api", key)), ("plan", plan))
            .await;
        (answer.allowed, answer.rule, answer.remaining)
    };
    assert_eq!(ask("ann", "free", 1000).await, (true, "daily".into(), 0));
    assert_eq!(ask("ann", "free", 1).await, (false, "daily".into(), 0));
    assert_eq!(
        ask("ann", "pro", 1).await,
        (true, "daily-pro".into(), 98_999)
    );
    assert_eq!(
        ask("acme", "pro", 1).await,
        (true, "daily-acme".into(), 4_999_999)
    );
}

#[tokio::test]
async fn failed_logins_by_address_and_account() {
    let kitchen = Kitchen::with_recipe("login-account").await;
    let log_in = async |account: &str, address: &str, succeeds: bool| {
        let allowed = kitchen
            .ask(call("login", account), ("address", address))
            .await
            .allowed;
        if allowed && succeeds {
            let refund = ShouldRateLimitRequest {
                refund: true,
                ..call("login", account)
            };
            kitchen.ask(refund, ("address", address)).await;
        }
        allowed
    };
    for attempt in 0..30 {
        assert!(log_in("ann", "192.0.2.1", true).await);
        assert_eq!(
            log_in(
                ["bob@x.test", "Bob@x.test "][attempt % 2],
                &format!("192.0.3.{attempt}"),
                false
            )
            .await,
            attempt < 5
        );
        assert_eq!(
            log_in(
                &format!("guess-{attempt}"),
                &format!("2001:db8::{attempt}"),
                false
            )
            .await,
            attempt < 20
        );
    }
}

#[tokio::test]
async fn llm_tokens_are_held_and_settled() {
    let (kitchen, [check, settle]) = (Kitchen::with_recipe("chat-tokens").await, commands("req-7"));
    let dear = |hold| check.replace("req-7", hold).replace("8000", "48000");
    assert!(kitchen.run(&dear("req-7")).await);
    assert!(!kitchen.run(&dear("req-8")).await);
    assert!(kitchen.run(&settle).await);
    assert!(kitchen.run(&dear("req-8")).await && kitchen.run(&check.replace("ann", "bob")).await);
}

#[tokio::test]
async fn concurrent_streams_by_plan() {
    let (kitchen, [check, settle]) = (
        Kitchen::with_recipe("streams-pro").await,
        commands("video-1"),
    );
    for (hold, passes) in [
        ("video-1", true),
        ("2", true),
        ("3", true),
        ("4", false),
        ("video-1", true),
    ] {
        assert_eq!(
            kitchen.run(&check.replace("video-1", hold)).await,
            passes,
            "{hold}"
        );
    }
    assert!(kitchen.run(&settle).await && kitchen.run(&check.replace("video-1", "4")).await);
    assert_eq!(
        kitchen
            .ask(call("stream", "ann"), ("plan", "pro"))
            .await
            .remaining,
        16
    );
}

#[tokio::test]
async fn workers_share_a_partners_rate() {
    let (kitchen, [check]) = (
        Kitchen::with_recipe("route=partner").await,
        commands("--max-wait"),
    );
    let began = std::time::Instant::now();
    let passed = futures_util::future::join_all((0..20).map(|_| kitchen.run(&check))).await;
    assert!(!passed.contains(&false) && began.elapsed().as_millis() >= 1_900);
}

/// The manual of 0.1.0 gave these rules.
#[tokio::test]
async fn llm_tokens_by_overdraft_still_work() {
    let rules = "rules:
  - {name: chat-requests, match: [route=chat, key], rate: 20, period: 1m}
  - {name: chat-tokens, match: [route=chat*, key, model], per: [key, model], rate: 50000, period: 1m, cost: 0, overdraft: true}";
    let kitchen = Kitchen::with_rules(rules).await;
    let before = async |key| kitchen.ask(call("chat", key), ("model", "large")).await;
    assert!(before("ann").await.allowed);
    kitchen
        .ask(
            costing(80_000, call("chat-usage", "ann")),
            ("model", "large"),
        )
        .await;
    let in_debt = before("ann").await;
    assert_eq!(
        (in_debt.allowed, in_debt.rule.as_str()),
        (false, "chat-tokens")
    );
    assert!((20..=36).contains(&in_debt.retry_after.unwrap().seconds));

    let answers = futures_util::future::join_all((0..40).map(|_| before("bob"))).await;
    let denials: Vec<_> = answers.iter().filter(|answer| !answer.allowed).collect();
    assert!((15..=20).contains(&denials.len()) && denials[0].rule == "chat-requests");
}
