//! The recipes of the manual, with their rules read from the page.

use rategate::proto::v1::{ShouldRateLimitRequest, ShouldRateLimitResponse};

use crate::manual::yaml_blocks;
use crate::support::{Rategate, Redis, call, repo_path};

struct Kitchen(
    Rategate,
    #[allow(dead_code, reason = "it runs until dropped")] Redis,
);

impl Kitchen {
    async fn with_recipe(rule: &str) -> Self {
        let (page, redis) = (
            std::fs::read_to_string(repo_path("docs/recipes.md")).unwrap(),
            Redis::start().await,
        );
        let rules = yaml_blocks(&page)
            .find(|block| block.contains(rule))
            .unwrap();
        Self(
            Rategate::builder().rules(rules).redis(&redis).start().await,
            redis,
        )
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
    let log_in = async |account: &str, address, succeeds: bool| {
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
            log_in("bob", ["192.0.2.2", "192.0.2.3"][attempt % 2], false).await,
            attempt < 5
        );
        assert_eq!(
            log_in(&format!("guess-{attempt}"), "192.0.2.4", false).await,
            attempt < 20
        );
    }
}

#[tokio::test]
async fn requests_a_minute_beside_llm_tokens_a_minute() {
    let kitchen = Kitchen::with_recipe("chat-tokens").await;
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
