//! Rate limits in a Rust backend: a [`Client`], and a [`RateLimitLayer`] for axum and tonic servers.
//!
//! ```no_run
//! use rategate::client::{Call, Client, RateLimitLayer};
//!
//! # fn limited(app: axum::Router) -> Result<axum::Router, tonic::Status> {
//! let client = Client::new("http://127.0.0.1:8081")?;
//! let limit = RateLimitLayer::new(client, |request| {
//!     let key = request.headers.get("x-api-key");
//!     Call::new("orders", key.map_or(&[][..], |key| key.as_bytes()))
//! });
//! # Ok(
//! app.layer(limit)
//! # )}
//! ```

mod call;
mod hold;
mod layer;
mod response;
mod rpc;

pub use tonic::{Code, Status};

pub use self::call::Call;
pub use self::hold::Costs;
pub use self::layer::{RateLimit, RateLimitLayer, WhenUnavailable};
pub use self::response::ResponseBody;
pub use self::rpc::Client;
