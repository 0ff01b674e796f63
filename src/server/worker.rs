//! The decision threads.
//!
//! Each has its own single-threaded runtime, limiter and Redis connection, which takes half the
//! CPU of one runtime shared by all. A connection stays on the worker that it is dealt to.

use std::sync::Arc;

use hyper_util::service::TowerToHyperService;
use tokio::runtime::{Builder, Handle};

use super::Settings;
use super::connection::{Connection, Connections, Protocol};
use super::listener::Listener;
use super::monitoring::Readiness;
use super::tls::Tls;
use crate::api::grpc::Grpc;
use crate::api::{Api, http};
use crate::limiter::{Limiter, Shared};
use crate::store::RedisStore;
use crate::store::redis::RedisSettings;

#[derive(Clone, Copy)]
pub(super) enum Port {
    Grpc,
    Http,
}

pub(super) struct Workers {
    workers: Arc<[Worker]>,
    connections: Connections,
}

struct Worker {
    runtime: Handle,
    grpc: Grpc,
    http: TowerToHyperService<axum::Router>,
    /// Each of the worker's connections holds a clone.
    load: Arc<()>,
}

impl Workers {
    pub fn start(
        settings: &Settings,
        shared: &Arc<Shared>,
        redis: Option<&Arc<RedisSettings>>,
        readiness: &Readiness,
        connections: &Connections,
    ) -> anyhow::Result<Self> {
        let cpus = || std::thread::available_parallelism().map_or(1, usize::from);
        let start = |number| {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            let handle = runtime.handle().clone();
            std::thread::Builder::new()
                .name(format!("worker-{number}"))
                .spawn(move || runtime.block_on(std::future::pending::<()>()))?;

            let _on_the_worker = handle.enter();
            let redis = redis.map(RedisStore::start).transpose()?;
            let headers = &settings.headers;
            let api = Arc::new(Api {
                limiter: Limiter::new(shared.clone(), redis),
                backend_headers: headers.headers(headers.for_backends),
                envoy_headers: headers.headers(headers.for_envoy),
            });
            anyhow::Ok(Worker {
                runtime: handle.clone(),
                grpc: Grpc::new(api.clone(), readiness.grpc_health()),
                http: TowerToHyperService::new(http::router(api)),
                load: Arc::default(),
            })
        };
        let count = settings.workers.map_or_else(cpus, usize::from);
        Ok(Self {
            workers: (0..count).map(start).collect::<Result<_, _>>()?,
            connections: connections.clone(),
        })
    }

    /// Deals each connection to the worker that has the fewest.
    pub fn serve(&self, listener: Listener, port: Port, tls: Option<Tls>) {
        let workers = self.workers.clone();
        self.connections.accept(listener, tls, move |connection| {
            if let Some(worker) = workers.iter().min_by_key(|w| Arc::strong_count(&w.load)) {
                worker.serve(connection, port);
            }
        });
    }
}

impl Worker {
    fn serve(&self, connection: Connection, port: Port) {
        let (grpc, http, load) = (self.grpc.clone(), self.http.clone(), self.load.clone());
        self.runtime.spawn(async move {
            match port {
                Port::Grpc => connection.serve(grpc, Protocol::Http2).await,
                Port::Http => connection.serve(http, Protocol::Any).await,
            }
            drop(load);
        });
    }
}
