//! Whether and where events are recorded.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};

use super::values::positive_duration;
use crate::source::postgres::Database;
use crate::stats::events::Sink;

#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Events", about = None, long_about = None)]
pub struct EventSettings {
    /// Record who is limited: stdout, a file's path, postgres or off
    #[arg(long, env = "RATEGATE_EVENTS", value_name = "SINK")]
    #[arg(default_value = "off")]
    events: PathBuf,

    /// How long events are kept in Postgres
    #[arg(long, env = "RATEGATE_EVENTS_RETENTION", value_name = "TIME")]
    #[arg(default_value = "7d", value_parser = positive_duration)]
    events_retention: Duration,
}

impl EventSettings {
    pub fn sink(&self, database: Option<&Database>) -> anyhow::Result<Option<Sink>> {
        let path = &self.events;
        Ok(Some(match &*path.to_string_lossy().to_ascii_lowercase() {
            "off" => return Ok(None),
            "stdout" => Sink::Stdout,
            "postgres" => Sink::Postgres {
                database: database
                    .context("--events postgres needs --database-url")?
                    .clone(),
                retention: self.events_retention,
            },
            // It is not repeated, since it may hold a password.
            url if url.contains("://") => {
                bail!("--events takes no URL; write --events postgres, which uses --database-url")
            }
            _ => Sink::file(path.clone())
                .with_context(|| format!("cannot write --events to {}", path.display()))?,
        }))
    }
}
