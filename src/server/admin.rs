//! The admin port: its settings, and whether it opens.

use std::io::{IsTerminal, Write, stderr, stdin};
use std::net::Ipv4Addr;
use std::path::PathBuf;

use anyhow::Context;
use axum::Router;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use tokio::runtime::Handle;

use super::connection::Connections;
use super::listener::{Address, Listener};
use super::tls::Tls;
use super::{Secret, Server, ratelimit, threads};
use crate::admin::{self, Operations, Replica, Token};

#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Admin", about = None, long_about = None)]
pub struct AdminSettings {
    /// The admin API and the console
    #[arg(long, env = "RATEGATE_ADMIN_ADDR", value_name = "ADDR")]
    #[arg(default_value = "127.0.0.1:6070")]
    pub admin_addr: Address,

    /// The admin port's bearer token [default: the port is closed, but in a terminal one is made up]
    #[arg(long, env = "RATEGATE_ADMIN_TOKEN", value_name = "SECRET")]
    #[arg(hide_env_values = true)]
    pub admin_token: Option<Secret>,

    /// A file that holds --admin-token
    #[arg(long, env = "RATEGATE_ADMIN_TOKEN_FILE", value_name = "PATH")]
    #[arg(conflicts_with = "admin_token")]
    pub admin_token_file: Option<PathBuf>,

    /// Serve the admin port over TLS with this certificate chain
    #[arg(long, env = "RATEGATE_ADMIN_TLS_CERT", value_name = "PEM")]
    #[arg(requires = "admin_tls_key")]
    pub admin_tls_cert: Option<PathBuf>,

    /// The key of --admin-tls-cert
    #[arg(long, env = "RATEGATE_ADMIN_TLS_KEY", value_name = "PEM")]
    #[arg(requires = "admin_tls_cert")]
    pub admin_tls_key: Option<PathBuf>,
}

pub(super) struct AdminPort {
    listener: Listener,
    tls: Option<Tls>,
    /// Its own, where a large edit holds up neither decisions nor probes.
    thread: Handle,
}

impl AdminSettings {
    /// With the token as text, if it was made up for someone at a terminal.
    pub(super) fn token(&self) -> anyhow::Result<Option<(Token, Option<String>)>> {
        let given = Secret::read(self.admin_token.as_ref(), self.admin_token_file.as_deref())?;
        if let Some(token) = given {
            return Ok(Some((token.parse().context("bad --admin-token")?, None)));
        }
        if !(stdin().is_terminal() && stderr().is_terminal()) {
            return Ok(None);
        }
        let mut random = [0; 18];
        getrandom::fill(&mut random)?;
        let token = BASE64_URL_SAFE_NO_PAD.encode(random);
        Ok(Some((token.parse()?, Some(token))))
    }

    async fn bind(&self, address: &Address) -> anyhow::Result<AdminPort> {
        let files = self.admin_tls_cert.clone().zip(self.admin_tls_key.clone());
        let (thread, address) = (threads::for_slow_work("admin")?, address.clone());
        let listener = thread.spawn(async move { Listener::bind("--admin-addr", &address).await });
        Ok(AdminPort {
            tls: files
                .map(|(cert, key)| Tls::start(cert, key, None))
                .transpose()?,
            listener: listener.await??,
            thread,
        })
    }
}

/// `None` if the port stays closed.
pub(super) async fn open(server: &Server) -> anyhow::Result<Option<AdminPort>> {
    let settings = &server.settings.admin;
    let mut address = settings.admin_addr.clone();
    match &server.token {
        None if server.drop_in.is_none() => Ok(None),
        None | Some((_, None)) => settings.bind(&address).await.map(Some),
        Some((_, Some(_made_up))) => {
            if let Address::Tcp(address) = &mut address
                && !address.ip().is_loopback()
            {
                address.set_ip(Ipv4Addr::LOCALHOST.into());
            }
            // Nobody asked for the port, so a second replica on this machine does without it.
            let port = settings.bind(&address).await;
            Ok(port
                .inspect_err(|error| tracing::warn!("no console: {error:#}"))
                .ok())
        }
    }
}

impl AdminPort {
    pub fn serve(self, server: &Server) -> anyhow::Result<()> {
        let thread = self.thread.clone();
        let _on_that_thread = thread.enter();
        let catalog = &server.shared.catalog;
        let mut router = Router::new();
        if server.drop_in.is_some() {
            router = ratelimit::rlconfig(catalog.clone());
        }
        if let Some((token, made_up)) = &server.token {
            let replica = Replica {
                name: replica_name(server),
                limiter: server.limiter()?,
                shared: server.shared.clone(),
                redis: server.redis.clone(),
            };
            let operations = Operations {
                database: server.database.clone(),
                replica: Some(replica),
            };
            router = router.merge(admin::router(operations, token.clone()));
            self.announce(made_up.as_deref());
        }
        Connections::new(&server.settings.process).serve_here(self.listener, router, self.tls);
        Ok(())
    }

    fn announce(&self, made_up_token: Option<&str>) {
        let link = match (&self.listener.address, &self.tls) {
            (Address::Tcp(address), None) => format!("http://{address}/"),
            (Address::Tcp(address), Some(_)) => format!("https://{address}/"),
            (socket @ Address::Unix(_), _) => format!("{socket} "),
        };
        match made_up_token {
            // Straight to the terminal: a token never goes through the log.
            Some(token) => drop(writeln!(stderr(), "\n  Console: {link}#token={token}\n")),
            None => tracing::info!("admin API and console on {link}"),
        }
    }
}

fn replica_name(server: &Server) -> String {
    let (host, grpc) = (rustix::system::uname(), &server.settings.ports.grpc_addr);
    format!("{} (gRPC on {grpc})", host.nodename().to_string_lossy())
}
