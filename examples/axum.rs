//! An axum server behind the layer: `cargo run --example axum [URL [ADDRESS]]`, and then
//! `curl -i -H 'x-api-key: alice' localhost:3000/orders`.

use axum::routing::get;
use axum::{Extension, Router};
use rategate::client::{Call, Client, Costs, RateLimitLayer};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut args = std::env::args().skip(1);
    let url = args.next().unwrap_or("http://127.0.0.1:8081".into());
    let address = args.next().unwrap_or("127.0.0.1:3000".into());

    let limit = RateLimitLayer::new(Client::new(url)?, |request| {
        let key = request.headers.get("x-api-key");
        let key = key.map_or(&[][..], |key| key.as_bytes());
        match request.uri.path() {
            // An estimate, for the rules that have `unit: tokens`.
            "/chat" => Call::new("chat", key).with_cost("tokens", 8000),
            _ => Call::new("orders", key),
        }
    })
    .on_error(|status| eprintln!("rategate: {status}"));

    let app = Router::new()
        .route("/orders", get(async || "no orders\n"))
        .route("/chat", get(chat))
        .layer(limit);
    axum::serve(tokio::net::TcpListener::bind(address).await?, app).await?;
    Ok(())
}

async fn chat(Extension(costs): Extension<Costs>) -> &'static str {
    // The true cost, which takes the estimate's place when the response ends.
    costs.set("tokens", 1350);
    "hello\n"
}
