//! Envoy configurations, built from their routes.

use std::net::SocketAddr;

use serde_json::{Value, json};

use super::{Envoy, free_port};

const TYPES: &str = "type.googleapis.com/envoy.extensions";

pub struct Bootstrap {
    routes: Value,
    filters: Vec<Value>,
    clusters: Vec<Value>,
}

impl Bootstrap {
    pub fn new(routes: Value) -> Self {
        Self {
            routes,
            filters: Vec::new(),
            clusters: Vec::new(),
        }
    }

    /// The cluster `app`.
    pub fn app(mut self, port: u16) -> Self {
        self.clusters
            .push(cluster("app", loopback(port), "http_protocol_options"));
        self
    }

    /// Asks this server, over TLS if `ca` is given. It waits and fails closed, so that a call that
    /// fails is seen to.
    pub fn limiter(mut self, domain: &str, addr: SocketAddr, ca: Option<&str>) -> Self {
        let mut limiter = cluster("limiter", addr, "http2_protocol_options");
        if let Some(ca) = ca {
            limiter["transport_socket"] = json!({"name": "tls", "typed_config": {
                "@type": format!("{TYPES}.transport_sockets.tls.v3.UpstreamTlsContext"),
                "common_tls_context": {"validation_context": {"trusted_ca": {"filename": ca}}},
            }});
        }
        self.clusters.push(limiter);
        self.filters.push(json!({"name": "limit", "typed_config": {
            "@type": format!("{TYPES}.filters.http.ratelimit.v3.RateLimit"),
            "domain": domain,
            "timeout": "10s",
            "failure_mode_deny": true,
            "enable_x_ratelimit_headers": "DRAFT_VERSION_03",
            "rate_limit_service": {
                "transport_api_version": "V3",
                "grpc_service": {"envoy_grpc": {"cluster_name": "limiter"}},
            },
        }}));
        self
    }

    /// Gives the port on which it listens.
    pub async fn start(mut self) -> (u16, Envoy) {
        let router = json!({"@type": format!("{TYPES}.filters.http.router.v3.Router")});
        self.filters
            .push(json!({"name": "router", "typed_config": router}));
        let manager = json!({
            "@type": format!("{TYPES}.filters.network.http_connection_manager.v3.HttpConnectionManager"),
            "stat_prefix": "test",
            "use_remote_address": true,
            "route_config": {"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": self.routes}]},
            "http_filters": self.filters,
        });
        let port = free_port();
        let listener = json!({
            "address": address(loopback(port)),
            "filter_chains": [{"filters": [{"name": "http", "typed_config": manager}]}],
        });
        let config =
            json!({"static_resources": {"listeners": [listener], "clusters": self.clusters}});
        (port, Envoy::start(&config.to_string()).await)
    }
}

fn loopback(port: u16) -> SocketAddr {
    ([127, 0, 0, 1], port).into()
}

fn cluster(name: &str, addr: SocketAddr, protocol: &str) -> Value {
    let endpoints = json!([{"lb_endpoints": [{"endpoint": {"address": address(addr)}}]}]);
    json!({
        "name": name,
        "load_assignment": {"cluster_name": name, "endpoints": endpoints},
        "typed_extension_protocol_options": {
            "envoy.extensions.upstreams.http.v3.HttpProtocolOptions": {
                "@type": format!("{TYPES}.upstreams.http.v3.HttpProtocolOptions"),
                "explicit_http_config": {protocol: {}},
            },
        },
    })
}

fn address(addr: SocketAddr) -> Value {
    json!({"socket_address": {"address": addr.ip(), "port_value": addr.port()}})
}
