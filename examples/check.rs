//! Asks rategate whether alice may place an order: `cargo run --example check [URL]`.

use rategate::proto::v1::ShouldRateLimitRequest;
use rategate::proto::v1::rate_limiter_client::RateLimiterClient;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let url = std::env::args()
        .nth(1)
        .unwrap_or("http://127.0.0.1:8081".into());
    // Connect once, and clone the client for each task.
    let mut client = RateLimiterClient::connect(url).await?;

    let call = ShouldRateLimitRequest {
        route: "orders".into(),
        key: "alice".into(),
        ..Default::default()
    };
    let answer = client.should_rate_limit(call).await?.into_inner();
    match (answer.allowed, answer.retry_after) {
        (true, _) => println!("allowed, {} left", answer.remaining),
        (false, Some(wait)) => println!("denied, retry in {wait}"),
        (false, None) => println!("denied"),
    }
    Ok(())
}
