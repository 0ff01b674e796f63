//! The decision APIs: wire formats to and from the limiter's types.

mod backend;
mod envoy;
pub mod grpc;
mod headers;
pub mod http;

use tonic::Status;

pub use self::headers::{HeaderSet, Headers, SpringNames};
use crate::limiter::{BadCall, Limiter, Unavailable};

pub const MAX_MESSAGE_BYTES: usize = 4 * 1024 * 1024;

/// One per worker, behind gRPC and HTTP alike.
pub struct Api {
    pub limiter: Limiter,
    pub backend_headers: Headers,
    pub envoy_headers: Headers,
}

// Neither is ever UNKNOWN, on which Envoy lets a request pass whatever its failure mode.
impl From<BadCall> for Status {
    fn from(error: BadCall) -> Self {
        Self::invalid_argument(error.to_string())
    }
}

impl From<Unavailable> for Status {
    fn from(error: Unavailable) -> Self {
        Self::unavailable(error.to_string())
    }
}
