//! The admin port: whether it opens, and what it serves.

use std::io::{Write, stderr};
use std::net::Ipv4Addr;
use std::sync::Arc;

use tokio::runtime::Handle;

use super::parts::Server;
use super::settings::{AdminAccess, AdminSettings};
use super::threads;
use super::token_file::TokenFile;
use crate::admin::{self, Fleet, Local, Operations, Replica};
use crate::net::{Address, Listener, Tls};

pub(super) struct AdminPort {
    listener: Listener,
    tls: Option<Tls>,
    /// The port has its own thread, so that a large edit holds up neither decisions nor probes.
    thread: Handle,
}

/// `None` if the port stays closed.
pub(super) async fn open(server: &Server) -> anyhow::Result<Option<AdminPort>> {
    let settings = &server.settings.admin;
    let mut address = settings.admin_addr.clone();
    match server.admin.as_ref().map(|admin| &admin.made_up) {
        None if server.profile.open_admin_routes.is_none() => Ok(None),
        None | Some(None) => AdminPort::bind(settings, &address).await.map(Some),
        Some(Some(_made_up)) => {
            if let Address::Tcp(address) = &mut address
                && !address.ip().is_loopback()
            {
                address.set_ip(Ipv4Addr::LOCALHOST.into());
            }
            // Nobody asked for the port, so a second replica on this machine does without it.
            let port = AdminPort::bind(settings, &address).await;
            Ok(port
                .inspect_err(|error| tracing::warn!("no console: {error:#}"))
                .ok())
        }
    }
}

impl AdminPort {
    async fn bind(settings: &AdminSettings, address: &Address) -> anyhow::Result<AdminPort> {
        let files = settings
            .admin_tls_cert
            .clone()
            .zip(settings.admin_tls_key.clone());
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

    /// The file of a made-up token lasts as long as the value that this returns.
    pub fn serve(self, server: &Server, local: Arc<Local>) -> anyhow::Result<Option<TokenFile>> {
        let thread = self.thread.clone();
        let _on_that_thread = thread.enter();
        let mut router = server.profile.open_admin_routes.clone().unwrap_or_default();
        let mut token_file = None;
        if let Some(AdminAccess { access, made_up }) = &server.admin {
            let replica = Replica {
                name: local.name.clone(),
                limiter: server.limiter()?,
                fleet: Fleet::new(local),
                shared: server.shared.clone(),
                redis: server.redis.clone(),
            };
            let operations = Operations {
                database: server.database.clone(),
                replica: Some(replica),
                imports: Default::default(),
            };
            router = router.merge(admin::router(operations, access.clone()));
            token_file = made_up.as_deref().and_then(|token| self.leave(token));
            self.announce(made_up.as_deref());
        }
        server
            .settings
            .process
            .connections()
            .serve_here(self.listener, router, self.tls);
        Ok(token_file)
    }

    fn leave(&self, token: &str) -> Option<TokenFile> {
        TokenFile::create(&self.listener.address, token)
            .inspect_err(|error| tracing::warn!("commands will need --admin-token: {error}"))
            .ok()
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
