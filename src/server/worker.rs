//! The decision threads.
//!
//! Each has its own single-threaded runtime, limiter and Redis connection, so a call never
//! changes threads. A connection stays on the worker that it is first given to.

use std::sync::Arc;

use tokio::runtime::Handle;

use super::parts::Server;
use super::threads;
use crate::api::grpc::Grpc;
use crate::api::http::Http;
use crate::api::{Api, HeaderWriter, Tracer};
use crate::net::{Budget, Connection, Connections, Handler, Listener, Protocol, Tls, Turns};

/// The memory that one worker's calls may hold.
const BUDGET_BYTES: usize = 64 * 1024 * 1024;

#[derive(Clone, Copy)]
pub(super) enum Port {
    Grpc,
    Http,
}

pub(super) struct Workers {
    workers: Arc<[Worker]>,
}

struct Worker {
    runtime: Handle,
    grpc: Grpc,
    http: Http,
    budget: Budget,
    turns: Turns,
    /// Each of the worker's connections holds a clone, so the reference count says how many it has.
    load: Arc<()>,
}

impl Workers {
    pub fn start(server: &Server) -> anyhow::Result<Self> {
        let cpus = || std::thread::available_parallelism().map_or(1, usize::from);
        let count = server
            .settings
            .process
            .workers
            .map_or_else(cpus, usize::from);
        let start = |number| Worker::start(server, number);
        Ok(Self {
            workers: (0..count).map(start).collect::<Result<_, _>>()?,
        })
    }

    /// Gives each connection to the worker that has the fewest.
    pub fn serve(
        &self,
        listener: Listener,
        port: Port,
        tls: Option<Tls>,
        connections: &Connections,
    ) {
        let workers = self.workers.clone();
        connections.accept(listener, tls, move |connection| {
            if let Some(worker) = workers.iter().min_by_key(|w| Arc::strong_count(&w.load)) {
                worker.serve(connection, port);
            }
        });
    }
}

impl Worker {
    fn start(server: &Server, number: usize) -> anyhow::Result<Self> {
        let runtime = threads::for_decisions(format!("worker-{number}"))?;
        let _on_the_worker = runtime.enter();
        let api = Arc::new(Api {
            limiter: server.limiter()?,
            backend_headers: server.settings.answers.for_backends(),
            header_writer: HeaderWriter::default(),
            envoy: server
                .settings
                .answers
                .for_envoy(server.profile.names_rules_to_envoy),
            auth: server.settings.auth.options(),
            tracer: server.traces.as_ref().map(|traces| Tracer(traces.tracer())),
        });
        let probes = server.profile.http_probes.clone();
        // A port with probes is plain text, and must not be a way round mutual TLS.
        let decides = probes.is_none() || server.settings.tls.tls_client_ca.is_none();
        let http = Http::new(decides.then(|| api.clone()), probes.unwrap_or_default());
        Ok(Self {
            runtime: runtime.clone(),
            grpc: Grpc::new(api, server.readiness.grpc_health()),
            http,
            budget: Budget::new(BUDGET_BYTES),
            turns: Turns::start(),
            load: Arc::default(),
        })
    }

    fn serve(&self, connection: Connection, port: Port) {
        match port {
            Port::Grpc => self.spawn(connection, self.grpc.clone(), Protocol::Http2),
            Port::Http => self.spawn(connection, self.http.clone(), Protocol::Any),
        }
    }

    fn spawn(&self, connection: Connection, handler: impl Handler, protocol: Protocol) {
        let (budget, turns, load) = (self.budget.clone(), self.turns.clone(), self.load.clone());
        self.runtime.spawn(async move {
            connection.serve(handler, protocol, budget, turns).await;
            drop(load);
        });
    }
}
