//! Where rules come from, and what applies where none does.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use clap::{Args, ValueEnum};

use super::values::{ParseError, Secret, positive_duration};
use crate::compat::tree::TreeOptions;
use crate::engine::rules::Effect;
use crate::engine::{DEFAULT_LIMIT, parse_limit};
use crate::source::postgres::Database;

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Rules", about = None, long_about = None)]
pub struct RuleSettings {
    /// Rules from a YAML file or a folder of them, reloaded on change
    #[arg(long = "rules", env = "RATEGATE_RULES", value_name = "PATH")]
    pub files: Option<PathBuf>,

    #[command(flatten)]
    pub database: DatabaseSettings,

    /// The timer on which rules are read again
    #[arg(long, env = "RATEGATE_REFRESH_INTERVAL", value_name = "TIME")]
    #[arg(default_value = "5s", value_parser = positive_duration)]
    pub refresh_interval: Duration,

    /// For route/key calls that no rule matches; `off` allows them
    #[arg(long, env = "RATEGATE_DEFAULT_LIMIT", value_name = "LIMIT")]
    #[arg(default_value = DEFAULT_LIMIT, value_parser = default_limit)]
    pub default_limit: DefaultLimit,

    /// For a route/key call with an empty key
    #[arg(long, env = "RATEGATE_ON_EMPTY_KEY", value_name = "POLICY")]
    #[arg(default_value = "deny", ignore_case = true)]
    pub on_empty_key: EmptyKey,
}

#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None)]
pub struct DatabaseSettings {
    /// Rules from Postgres: postgres://USER:PASSWORD@HOST/DATABASE
    #[arg(long, env = "RATEGATE_DATABASE_URL", value_name = "URL")]
    #[arg(hide_env_values = true)]
    pub database_url: Option<Secret>,

    /// A file that holds --database-url, read for each connection
    #[arg(long, env = "RATEGATE_DATABASE_URL_FILE", value_name = "PATH")]
    #[arg(conflicts_with = "database_url")]
    pub database_url_file: Option<PathBuf>,
}

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Limits in envoyproxy/ratelimit's format", about = None, long_about = None)]
pub struct FormatSettings {
    /// Let several files add to one domain
    #[arg(long, env = "RATEGATE_MERGE_DOMAINS")]
    pub merge_domains: bool,

    /// Make every limit a quota: a call is denied only when all of its limits are spent
    #[arg(long, env = "RATEGATE_QUOTA_MODE")]
    pub quota_mode: bool,

    /// Let months follow the calendar, where they would be 30 days
    #[arg(long, env = "RATEGATE_CALENDAR_MONTHS")]
    pub calendar_months: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct DefaultLimit(pub Option<Effect>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum EmptyKey {
    Deny,
    Allow,
}

impl RuleSettings {
    pub fn allows_empty_key(&self) -> bool {
        self.on_empty_key == EmptyKey::Allow
    }
}

impl DatabaseSettings {
    pub fn read(&self) -> anyhow::Result<Option<Database>> {
        let url = Secret::read(
            self.database_url.as_ref(),
            self.database_url_file.as_deref(),
        )?;
        let database = url.map(|url| url.parse::<Database>()).transpose();
        let database = database.context("bad --database-url")?;
        Ok(database.map(|database| database.following(self.database_url_file.clone())))
    }
}

impl FormatSettings {
    pub fn options(&self) -> TreeOptions {
        TreeOptions {
            merge_domains: self.merge_domains,
            quota_mode: self.quota_mode,
            calendar_months: self.calendar_months,
        }
    }
}

fn default_limit(text: &str) -> Result<DefaultLimit, ParseError> {
    let on = !text.trim().eq_ignore_ascii_case("off");
    Ok(DefaultLimit(on.then(|| parse_limit(text)).transpose()?))
}
