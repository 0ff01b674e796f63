//! Limits over xDS, as Envoy Gateway sends them: one aggregated, state-of-the-world stream.

mod resource;

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use futures_util::{FutureExt, stream};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tonic::metadata::MetadataMap;
use tonic::transport::Endpoint;
use tonic::{Code, Extensions, Request};

use super::tree::TreeOptions;
use crate::engine::rules::Matchers;
use crate::proto::xds::aggregated_discovery_service_client::AggregatedDiscoveryServiceClient;
use crate::proto::xds::{DiscoveryRequest, DiscoveryResponse, Node, Status};
use crate::source::{LoadedRules, SourceHandle};

const MAX_RESPONSE_BYTES: usize = 64 * 1024 * 1024;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const KEEPALIVE: Duration = Duration::from_secs(15);
/// Finds a server that is frozen. One in Go closes the connection on pings under five minutes apart.
const PING_INTERVAL: Duration = Duration::from_secs(330);
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub struct Xds {
    /// Called for each connection, so that renewed certificates are read.
    pub endpoint: Box<dyn Fn() -> anyhow::Result<Endpoint> + Send + Sync>,
    pub node: Node,
    /// Likewise, for a renewed token.
    pub headers: Box<dyn Fn() -> anyhow::Result<MetadataMap> + Send + Sync>,
    pub options: TreeOptions,
}

/// Keeps the catalog current for ever. While the server is away, the last good limits serve.
pub async fn watch(xds: Xds, source: SourceHandle, interval: Duration) {
    let mut client = Client {
        xds,
        source,
        interval,
        pause: FIRST_PAUSE,
        accepted: String::new(),
        is_current: false,
        applied: None,
    };
    loop {
        let Err(error) = client.follow().await;
        client.source.failed(&format_args!("{error:#}"));
        // Spread out, so that replicas do not return all at once.
        sleep(client.pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        client.pause = LONGEST_PAUSE.min(client.pause * 2);
    }
}

struct Client {
    xds: Xds,
    source: SourceHandle,
    interval: Duration,
    pause: Duration,
    /// The version of the latest valid response on this stream.
    accepted: String,
    /// This stream has brought limits, and its latest response could be read.
    is_current: bool,
    applied: Option<Vec<prost_types::Any>>,
}

impl Client {
    async fn follow(&mut self) -> anyhow::Result<Infallible> {
        // With no version, the server answers at once, which proves that it can be read again.
        self.accepted.clear();
        self.is_current = false;
        let (requests, mut outbox) = mpsc::channel(1);
        requests.send(self.request(String::new(), None)).await?;
        let outbox = stream::poll_fn(move |context| outbox.poll_recv(context));
        let call = Request::from_parts((self.xds.headers)()?, Extensions::new(), outbox);

        let endpoint = (self.xds.endpoint)()?
            .http2_keep_alive_interval(PING_INTERVAL)
            .tcp_keepalive(Some(KEEPALIVE))
            .tcp_keepalive_interval(Some(KEEPALIVE / 3))
            .tcp_keepalive_retries(Some(3));
        let channel = timeout(CONNECT_TIMEOUT, endpoint.connect()).await;
        let channel = channel.context("no connection")?;
        let channel = channel.map_err(|error| anyhow!("{}", anyhow!(error).root_cause()))?;
        let mut responses = AggregatedDiscoveryServiceClient::new(channel)
            .max_decoding_message_size(MAX_RESPONSE_BYTES)
            .stream_aggregated_resources(call)
            .await?
            .into_inner();
        loop {
            let Ok(response) = timeout(self.interval, responses.message()).await else {
                // The server would have said if anything had changed.
                if self.is_current {
                    self.source.unchanged();
                }
                continue;
            };
            let mut response = response?.context("the server ended the stream")?;
            // A server need not wait for our answer, and each response replaces those before it.
            let mut broken = None;
            while let Some(next) = responses.message().now_or_never() {
                match next {
                    Ok(Some(newer)) => response = newer,
                    end => {
                        broken = end.err();
                        break;
                    }
                }
            }
            self.pause = FIRST_PAUSE;
            let refusal = self.apply(&response).err();
            if refusal.is_none() {
                self.accepted = response.version_info;
            } else {
                // Some servers answer a refusal by sending the same again.
                sleep(FIRST_PAUSE).await;
            }
            broken.map_or(Ok(()), Err)?;
            // Most servers send nothing more until they have our answer, and then only their latest.
            self.source.rested().await;
            requests.send(self.request(response.nonce, refusal)).await?;
        }
    }

    /// Valid domains apply even when others make this a refusal.
    fn apply(&mut self, response: &DiscoveryResponse) -> Result<(), String> {
        self.is_current = false;
        let started = Instant::now();
        let trees = response
            .resources
            .iter()
            .map(|any| resource::read(any, self.xds.options));
        let trees: Vec<_> = trees
            .collect::<Result<_, _>>()
            .inspect_err(|error| self.source.failed(error))?;
        let errors = Matchers::build(&trees, None).errors;
        if self.applied.as_ref() != Some(&response.resources) {
            self.applied = Some(response.resources.clone());
            let loaded = LoadedRules {
                matchers: trees,
                ..LoadedRules::default()
            };
            self.source.loaded(loaded, started.elapsed());
        }
        self.is_current = true;
        self.source.unchanged();
        errors
            .first()
            .map_or(Ok(()), |error| Err(error.to_string()))
    }

    fn request(&self, response_nonce: String, refusal: Option<String>) -> DiscoveryRequest {
        let code = Code::InvalidArgument.into();
        DiscoveryRequest {
            version_info: self.accepted.clone(),
            node: Some(self.xds.node.clone()),
            type_url: resource::TYPE_URL.to_owned(),
            response_nonce,
            error_detail: refusal.map(|message| Status { code, message }),
        }
    }
}
