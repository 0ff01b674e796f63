//! The admin port.

use std::io::{IsTerminal, stderr, stdin};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;

use super::values::Secret;
use crate::admin::{Access, Token, UsersFile};
use crate::net::Address;

#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Admin", about = None, long_about = None)]
pub struct AdminSettings {
    /// The admin API and the console
    #[arg(long, env = "RATEGATE_ADMIN_ADDR", value_name = "ADDR")]
    #[arg(default_value = "127.0.0.1:6070")]
    pub admin_addr: Address,

    /// The admin port's shared token, an editor's [default: without --admin-users the port is closed, but in a terminal one is made up]
    #[arg(long, env = "RATEGATE_ADMIN_TOKEN", value_name = "SECRET")]
    #[arg(hide_env_values = true)]
    pub admin_token: Option<Secret>,

    /// A file that holds --admin-token
    #[arg(long, env = "RATEGATE_ADMIN_TOKEN_FILE", value_name = "PATH")]
    #[arg(conflicts_with = "admin_token")]
    pub admin_token_file: Option<PathBuf>,

    /// A file of users with roles, as `rategate users add` writes it; changes count at once
    #[arg(long, env = "RATEGATE_ADMIN_USERS", value_name = "FILE")]
    pub admin_users: Option<PathBuf>,

    /// Serve the admin port over TLS with this certificate chain
    #[arg(long, env = "RATEGATE_ADMIN_TLS_CERT", value_name = "PEM")]
    #[arg(requires = "admin_tls_key")]
    pub admin_tls_cert: Option<PathBuf>,

    /// The key of --admin-tls-cert
    #[arg(long, env = "RATEGATE_ADMIN_TLS_KEY", value_name = "PEM")]
    #[arg(requires = "admin_tls_cert")]
    pub admin_tls_key: Option<PathBuf>,
}

/// Who gets in at the admin port.
pub struct AdminAccess {
    pub access: Arc<Access>,
    /// The token, if it was made up for someone at a terminal.
    pub made_up: Option<String>,
}

impl AdminSettings {
    /// `None` if nobody does.
    pub fn access(&self) -> anyhow::Result<Option<AdminAccess>> {
        let given = Secret::read(self.admin_token.as_ref(), self.admin_token_file.as_deref())?;
        let token = given.map(|token| token.parse().context("bad --admin-token"));
        let users = self.admin_users.as_ref().map(|path| {
            UsersFile::open(path)
                .with_context(|| format!("cannot read {} (--admin-users)", path.display()))
        });
        let (mut token, users, mut made_up) = (token.transpose()?, users.transpose()?, None);
        if token.is_none() && users.is_none() {
            if !(stdin().is_terminal() && stderr().is_terminal()) {
                return Ok(None);
            }
            let (random, text) = Token::random()?;
            (token, made_up) = (Some(random), Some(text));
        }
        let access = Arc::new(Access { token, users });
        Ok(Some(AdminAccess { access, made_up }))
    }
}
