//! The ceilings: a tonic server and a hyper server that do nothing but say yes.

use std::net::SocketAddr;

use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use rategate::proto::envoy::rate_limit_response::Code;
use rategate::proto::envoy::rate_limit_service_server::{RateLimitService, RateLimitServiceServer};
use rategate::proto::envoy::{RateLimitRequest, RateLimitResponse};
use tokio::net::TcpListener;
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

pub async fn serve_http1(addr: SocketAddr) -> anyhow::Result<()> {
    let allow = hyper::service::service_fn(async |request: hyper::Request<Incoming>| {
        // A body that is left unread would end the connection.
        axum::body::to_bytes(axum::body::Body::new(request.into_body()), usize::MAX).await?;
        Ok::<_, axum::Error>(hyper::Response::new(String::new()))
    });
    let listener = TcpListener::bind(addr).await?;
    loop {
        let (stream, _) = listener.accept().await?;
        stream.set_nodelay(true)?;
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), allow));
    }
}
