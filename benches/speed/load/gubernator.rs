//! Gubernator's own gRPC call, as it does not serve Envoy's. The caller states each limit.

use prost::Message;

use super::results::Answer;

pub const PATH: &str = "/pb.gubernator.V1/GetRateLimits";

#[derive(Message)]
pub struct Request {
    #[prost(message, repeated, tag = "1")]
    pub limits: Vec<Limit>,
}

#[derive(Message)]
pub struct Limit {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub unique_key: String,
    #[prost(uint64, tag = "3")]
    pub hits: u64,
    #[prost(uint64, tag = "4")]
    pub limit: u64,
    #[prost(uint64, tag = "5")]
    pub duration_millis: u64,
}

/// Reads the answer for the first limit. It starts with its status, or with its limit if the status is
/// the default, `UNDER_LIMIT`. An error has neither.
pub fn read_answer(first: &[u8]) -> Answer {
    const STATUS: u8 = 1 << 3;
    const LIMIT: u8 = 2 << 3;
    match first {
        [STATUS, ..] => Answer::Denied,
        [LIMIT, ..] => Answer::Allowed,
        _ => Answer::Failed,
    }
}
