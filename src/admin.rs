//! The admin port: the API that operates rategate, and the console that uses it.

mod access;

use axum::routing::get;
use axum::{Json, Router, middleware};

pub use self::access::{BadToken, Token};

/// Everything under `/api` needs the token.
pub fn router(token: Token) -> Router {
    let status = async || Json(serde_json::json!({"version": env!("CARGO_PKG_VERSION")}));
    Router::new()
        .route("/api/v1/status", get(status))
        .route_layer(middleware::from_fn_with_state(token, access::guard))
}
