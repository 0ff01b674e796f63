//! Starts the servers to be measured, each on its core.

use std::env;
use std::net::SocketAddr;
use std::process::Command;
use std::rc::Rc;

use anyhow::Result;
use tokio::net::TcpStream;

use crate::lab::Lab;
use crate::server::{Server, loopback};
use crate::support::{Builder, Process, Rategate, Redis, free_port, repo_path};

pub const ADMIN_TOKEN: &str = "bench";
pub const LEASE: &str = "10s";

impl Lab {
    pub async fn ceiling(&self) -> Result<Server> {
        self.empty_handler("--serve-ceiling").await
    }

    pub async fn http1_ceiling(&self) -> Result<Server> {
        self.empty_handler("--serve-http1-ceiling").await
    }

    async fn empty_handler(&self, flag: &'static str) -> Result<Server> {
        let port = free_port();
        let start = run_self(flag, port, None);
        let process = self.cores.on_server(start).await??;
        Ok(Server::other(port, process.pid(), process))
    }

    /// An axum server, behind the Rust layer if it is given rategate's address.
    pub async fn backend(&self, rategate: Option<SocketAddr>) -> Result<Server> {
        let port = free_port();
        let start = run_self(
            "--serve-backend",
            port,
            rategate.map(|addr| addr.to_string()),
        );
        let process = self.cores.on_server(start).await??;
        Ok(Server::other(port, process.pid(), process))
    }

    /// The binary under test, with all its bookkeeping on, which an admin token brings about.
    pub fn settings(&self) -> Builder {
        self.without_admin()
            .env("RATEGATE_ADMIN_TOKEN", ADMIN_TOKEN)
    }

    pub fn with_leases(&self) -> Builder {
        self.settings().args(["--lease", LEASE])
    }

    /// With the benchmark's rules and otherwise its defaults.
    pub fn without_admin(&self) -> Builder {
        Rategate::builder()
            .program(&self.options.binary[0])
            .env("RATEGATE_RULES", repo_path("benches/speed/rules"))
    }

    pub async fn in_memory(&self, settings: Builder) -> Result<Server> {
        let mut rategate = self.cores.on_server(async { settings.spawn() }).await?;
        rategate.wait_until_ready().await;
        Ok(Server {
            addr: rategate.grpc_addr.parse()?,
            replica: None,
            pid: Some(rategate.process.pid()),
            redis: Vec::new(),
            rategate: Some(Rc::new(rategate)),
            keeps: Vec::new(),
        })
    }

    /// With a Redis of its own.
    pub async fn on_redis(&self, settings: Builder) -> Result<Server> {
        let redis = Redis::start().await;
        self.on_nodes(settings, redis.url(), vec![redis]).await
    }

    /// Two replicas, each with its own counts unless `settings` name a Redis.
    pub async fn pair(&self, settings: Builder) -> Result<Server> {
        let mut first = self.in_memory(settings.clone()).await?;
        let second = self.in_memory(settings).await?;
        first.replica = Some(second.addr);
        first.keeps.push(Rc::new(second));
        Ok(first)
    }

    /// Two replicas, which reach a Redis of their own through the relay.
    pub async fn pair_on_distant_redis(&self, settings: Builder) -> Result<Server> {
        let (redis, port) = (Redis::start().await, free_port());
        let relay = run_self("--relay", port, Some(redis.addr())).await?;
        let url = format!("redis://{}", loopback(port));
        let mut server = self.pair(settings.args(["--redis-url", &url])).await?;
        server.redis.push(loopback(redis.port));
        server.keeps.push(Rc::new((relay, redis)));
        Ok(server)
    }

    pub async fn on_cluster(&self, settings: Builder, size: usize) -> Result<Server> {
        let nodes = Redis::start_cluster(size, &[]).await;
        self.on_nodes(settings, Redis::cluster_url(&nodes), nodes)
            .await
    }

    async fn on_nodes(&self, settings: Builder, url: String, nodes: Vec<Redis>) -> Result<Server> {
        let server = self.in_memory(settings.args(["--redis-url", &url])).await?;
        Ok(Server {
            redis: nodes.iter().map(|node| loopback(node.port)).collect(),
            keeps: vec![Rc::new(nodes)],
            ..server
        })
    }
}

/// Runs the benchmark itself as a server on `port`, and waits until it listens.
async fn run_self(flag: &str, port: u16, argument: Option<String>) -> Result<Process> {
    let mut command = Command::new(env::current_exe()?);
    command
        .arg(flag)
        .arg(loopback(port).to_string())
        .args(argument);
    let mut process = Process::spawn(command);
    let listens = async |_: &_| TcpStream::connect(loopback(port)).await.is_ok();
    process.wait_until("it listens", listens).await;
    Ok(process)
}
