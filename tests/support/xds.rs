//! An xDS server that sends limits, as Envoy Gateway does.

use std::fs;
use std::sync::Arc;

use futures_util::stream::{self, BoxStream, StreamExt};
use parking_lot::Mutex;
use prost::Message;
use rategate::proto::xds::aggregated_discovery_service_server::{
    AggregatedDiscoveryService, AggregatedDiscoveryServiceServer,
};
use rategate::proto::xds::{DiscoveryRequest, DiscoveryResponse, RateLimitConfig};
use tokio::sync::watch;
use tonic::metadata::MetadataMap;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Certificate, Identity, Server, ServerTlsConfig};
use tonic::{Request, Response, Status, Streaming};

use super::{Pki, eventually};

const TYPE_URL: &str = "type.googleapis.com/ratelimit.config.ratelimit.v3.RateLimitConfig";

#[derive(Clone)]
pub struct XdsServer {
    pub addr: String,
    /// `None` ends every stream.
    current: watch::Sender<Option<DiscoveryResponse>>,
    pub requests: Arc<Mutex<Vec<(MetadataMap, DiscoveryRequest)>>>,
}

impl XdsServer {
    /// With mutual TLS. It sends nothing before the first `publish`.
    pub fn start(pki: &Pki) -> Self {
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let this = Self {
            addr: incoming.local_addr().unwrap().to_string(),
            current: watch::Sender::new(None),
            requests: Arc::default(),
        };
        let (identity, read) = (pki.issue("envoy-gateway"), |path| fs::read(path).unwrap());
        let tls = ServerTlsConfig::new()
            .identity(Identity::from_pem(
                read(&identity.cert),
                read(&identity.key),
            ))
            .client_ca_root(Certificate::from_pem(read(&pki.ca)));
        let service = AggregatedDiscoveryServiceServer::new(this.clone());
        tokio::spawn(
            Server::builder()
                .tls_config(tls)
                .unwrap()
                .serve_with_incoming(service, incoming),
        );
        this
    }

    /// Sends these domains as `version`, and gives the client's answer.
    pub async fn publish(&self, version: &str, domains: &[RateLimitConfig]) -> DiscoveryRequest {
        let resource = |config: &RateLimitConfig| prost_types::Any {
            type_url: TYPE_URL.into(),
            value: config.encode_to_vec(),
        };
        let nonce = format!("nonce-{version}");
        self.current.send_replace(Some(DiscoveryResponse {
            version_info: version.into(),
            resources: domains.iter().map(resource).collect(),
            type_url: TYPE_URL.into(),
            nonce: nonce.clone(),
        }));
        let answer = || {
            let requests = self.requests.lock();
            requests
                .iter()
                .map(|(_, request)| request)
                .find(|r| r.response_nonce == nonce)
                .cloned()
        };
        eventually("the client answers", async || answer().is_some()).await;
        answer().unwrap()
    }

    pub fn hang_up(&self) {
        self.current.send_replace(None);
    }
}

#[tonic::async_trait]
impl AggregatedDiscoveryService for XdsServer {
    type StreamAggregatedResourcesStream = BoxStream<'static, Result<DiscoveryResponse, Status>>;

    async fn stream_aggregated_resources(
        &self,
        request: Request<Streaming<DiscoveryRequest>>,
    ) -> Result<Response<Self::StreamAggregatedResourcesStream>, Status> {
        let ((headers, _, mut incoming), requests) = (request.into_parts(), self.requests.clone());
        tokio::spawn(async move {
            while let Ok(Some(request)) = incoming.message().await {
                assert_eq!(request.type_url, TYPE_URL);
                requests.lock().push((headers.clone(), request));
            }
        });
        let mut current = self.current.subscribe();
        if current.borrow().is_some() {
            current.mark_changed();
        }
        let responses = stream::unfold(current, async |mut current| {
            current.changed().await.ok()?;
            let response = current.borrow_and_update().clone()?;
            Some((Ok(response), current))
        });
        Ok(Response::new(responses.boxed()))
    }
}
