//! An axum server that does nothing but say yes, with or without the Rust layer before it.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use rategate::client::{Call, Client, RateLimitLayer, WhenUnavailable};
use tokio::net::TcpListener;

pub async fn serve(addr: SocketAddr, rategate: Option<&SocketAddr>) -> Result<()> {
    let mut app = Router::new().route("/", axum::routing::get(async || ()));
    if let Some(rategate) = rategate {
        let client = Client::new(format!("http://{rategate}"))?;
        let layer = RateLimitLayer::new(client.with_deadline(Duration::from_secs(10)), |request| {
            let user = request.headers.get("x-user-id");
            Call::new("orders", user.map_or(&[][..], |user| user.as_bytes()))
        });
        // A request that got no decision must not count as an answer.
        app = app.layer(layer.when_unavailable(WhenUnavailable::Deny));
    }
    let listener = TcpListener::bind(addr).await?;
    Ok(axum::serve(listener, app.with_state(())).await?)
}
