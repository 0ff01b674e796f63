//! The decision APIs: wire formats to and from the limiter's types.

mod auth;
mod backend;
mod body;
mod envoy;
pub mod grpc;
mod headers;
pub mod http;
pub mod json;
mod readiness;
mod service;
mod trace;

pub use self::auth::{AuthOptions, BadPath, client_address, request_values};
pub use self::body::MAX_MESSAGE_BYTES;
pub use self::headers::{HeaderNames, HeaderSet, HeaderWriter, Headers};
pub use self::readiness::Readiness;
pub use self::service::{Api, EnvoyOptions};
pub use self::trace::Tracer;
