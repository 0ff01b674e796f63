//! The admin port: its settings, and whether it opens.

use std::io::{IsTerminal, Write, stderr, stdin};
use std::net::Ipv4Addr;
use std::path::PathBuf;

use anyhow::Context;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};

use super::Secret;
use super::connection::Connections;
use super::listener::{Address, Listener};
use super::tls::Tls;
use crate::admin::{self, Token};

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
    token: Token,
    /// The token, if nobody knows it yet.
    made_up: Option<String>,
}

impl AdminSettings {
    /// `None` if the port stays closed.
    pub(super) async fn open(&self) -> anyhow::Result<Option<AdminPort>> {
        let token = Secret::read(self.admin_token.as_ref(), self.admin_token_file.as_deref())?;
        if let Some(token) = token {
            return self.bind(&self.admin_addr, &token).await.map(Some);
        }
        if !(stdin().is_terminal() && stderr().is_terminal()) {
            return Ok(None);
        }

        let mut random = [0; 18];
        getrandom::fill(&mut random)?;
        let token = BASE64_URL_SAFE_NO_PAD.encode(random);
        let mut address = self.admin_addr.clone();
        if let Address::Tcp(address) = &mut address
            && !address.ip().is_loopback()
        {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        // Nobody asked for the port, so a second replica on this machine does without it.
        let port = self.bind(&address, &token).await;
        let port = port.inspect_err(|error| tracing::warn!("no console: {error:#}"));
        let made_up = Some(token);
        Ok(port.ok().map(|port| AdminPort { made_up, ..port }))
    }

    async fn bind(&self, address: &Address, token: &str) -> anyhow::Result<AdminPort> {
        let files = self.admin_tls_cert.clone().zip(self.admin_tls_key.clone());
        let tls = files.map(|(cert, key)| Tls::start(cert, key, None));
        Ok(AdminPort {
            token: token.parse().context("bad --admin-token")?,
            tls: tls.transpose()?,
            listener: Listener::bind("--admin-addr", address).await?,
            made_up: None,
        })
    }
}

impl AdminPort {
    /// Serves on the current thread, away from the decisions.
    pub fn serve(self, connections: &Connections) {
        let link = match (&self.listener.address, &self.tls) {
            (Address::Tcp(address), None) => format!("http://{address}/"),
            (Address::Tcp(address), Some(_)) => format!("https://{address}/"),
            (socket @ Address::Unix(_), _) => format!("{socket} "),
        };
        match &self.made_up {
            // Straight to the terminal: a token never goes through the log.
            Some(token) => drop(writeln!(stderr(), "\n  Console: {link}#token={token}\n")),
            None => tracing::info!("admin API and console on {link}"),
        }
        connections.serve_here(self.listener, admin::router(self.token), self.tls);
    }
}
