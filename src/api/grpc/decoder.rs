//! Decodes a call, after making sure that it is not built to be slow to decode.

use prost::Message;
use tonic::Status;

use crate::api::body::SMALL_MESSAGE_BYTES;
use crate::engine::BadCall;
use crate::proto::envoy::RateLimitRequest;
use crate::proto::v1::{GetUsageRequest, SettleRequest, ShouldRateLimitRequest};

pub(super) trait Request: Message + Default + 'static {
    /// A million empty items fit in a message, and would take 250 MB once decoded.
    fn count_items(message: &[u8]) -> Result<(), Status>;
}

/// A view of the request that only counts: each repeated item decodes to `()`, which takes no
/// memory, and all other fields are skipped.
#[derive(Message)]
struct Counted {
    #[prost(message, repeated, tag = "2")]
    descriptors: Vec<()>,
}

#[derive(Message)]
struct Descriptors {
    #[prost(message, repeated, tag = "2")]
    each: Vec<Entries>,
}

#[derive(Message)]
struct Entries {
    #[prost(message, repeated, tag = "1")]
    each: Vec<()>,
}

#[derive(Message)]
struct Maps {
    #[prost(message, repeated, tag = "5")]
    attributes: Vec<()>,
    #[prost(message, repeated, tag = "7")]
    costs: Vec<()>,
}

impl Request for RateLimitRequest {
    fn count_items(message: &[u8]) -> Result<(), Status> {
        BadCall::check_descriptors(decode::<Counted>(message)?.descriptors.len())?;
        let descriptors = decode::<Descriptors>(message)?.each;
        Ok(BadCall::check_entries(
            descriptors.iter().map(|entries| entries.each.len()),
        )?)
    }
}

impl Request for ShouldRateLimitRequest {
    fn count_items(message: &[u8]) -> Result<(), Status> {
        let Maps { attributes, costs } = decode(message)?;
        BadCall::check_attributes(attributes.len())?;
        Ok(BadCall::check_costs(costs.len())?)
    }
}

impl Request for SettleRequest {
    /// Its maps have the same numbers.
    fn count_items(message: &[u8]) -> Result<(), Status> {
        ShouldRateLimitRequest::count_items(message)
    }
}

impl Request for GetUsageRequest {
    fn count_items(message: &[u8]) -> Result<(), Status> {
        ShouldRateLimitRequest::count_items(message)
    }
}

/// tonic's own decoder answers INTERNAL, which would lay the fault on the server.
fn decode<T: Message + Default>(message: &[u8]) -> Result<T, Status> {
    T::decode(message).map_err(|error| Status::invalid_argument(error.to_string()))
}

pub(super) fn decode_request<T: Request>(message: &[u8]) -> Result<T, Status> {
    if message.len() > SMALL_MESSAGE_BYTES {
        T::count_items(message)?;
    }
    decode(message)
}
