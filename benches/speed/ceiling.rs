//! The ceiling: a tonic server that does nothing but say yes.

use std::net::SocketAddr;

use rategate::proto::envoy::rate_limit_response::Code;
use rategate::proto::envoy::rate_limit_service_server::{RateLimitService, RateLimitServiceServer};
use rategate::proto::envoy::{RateLimitRequest, RateLimitResponse};
use tonic::transport::Server;
use tonic::{Request, Response, Status};

struct AllowAll;

#[tonic::async_trait]
impl RateLimitService for AllowAll {
    async fn should_rate_limit(
        &self,
        _: Request<RateLimitRequest>,
    ) -> Result<Response<RateLimitResponse>, Status> {
        Ok(Response::new(RateLimitResponse {
            overall_code: Code::Ok.into(),
            ..Default::default()
        }))
    }
}

pub async fn serve(addr: SocketAddr) -> anyhow::Result<()> {
    let service = RateLimitServiceServer::new(AllowAll);
    Ok(Server::builder().serve(addr, service).await?)
}
