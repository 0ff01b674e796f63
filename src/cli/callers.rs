//! `rategate callers`.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use hyper::Method;
use jiff::Timestamp;

use super::adds::{as_arguments, refuse_joined};
use super::client::{Request, ToRules};
use super::import::Import;
use super::output::{raw, say, table, warn};
use super::page::{Page, note_rest};
use crate::admin::{
    CallerEdited, CallerFilter, CallerName, CallerPage, CallerView, DeleteCaller, SetCaller, in_utc,
};
use crate::engine::rules::DEFAULT_DOMAIN;
use crate::server::parse_duration;

#[derive(Subcommand)]
pub enum Command {
    /// List the callers of every source
    #[command(
        after_help = "Examples:\n  rategate callers list\n  rategate callers list customer=42 --entry key"
    )]
    List {
        /// Only callers that add these
        #[arg(value_name = "KEY=VALUE")]
        adds: Vec<String>,
        #[command(flatten)]
        only: Only,
        #[command(flatten)]
        page: Page,
        #[command(flatten)]
        to: ToRules,
    },
    /// Show one caller, or the narrowest range around an address
    #[command(
        after_help = "Examples:\n  rategate callers get key=k_live_123\n  rategate callers get remote_address=203.0.113.7"
    )]
    Get {
        #[command(flatten)]
        name: Name,
        #[command(flatten)]
        to: ToRules,
    },
    Set(Set),
    /// Delete one caller
    #[command(after_help = "Example:\n  rategate callers delete key=k_live_123")]
    Delete {
        #[command(flatten)]
        name: Name,
        /// Only say what would change
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        to: ToRules,
    },
    Import(Import),
    /// Print the callers in Postgres as CSV
    #[command(after_help = "Example:\n  rategate callers export --entry key > keys.csv")]
    Export {
        #[command(flatten)]
        only: Only,
        #[command(flatten)]
        to: ToRules,
    },
}

#[derive(Args)]
#[command(about = None, long_about = None)]
pub struct Only {
    /// Only callers of this entry, such as key
    #[arg(long)]
    entry: Option<String>,
    /// Only this domain's callers
    #[arg(long)]
    domain: Option<String>,
}

#[derive(Args)]
#[command(about = None, long_about = None)]
pub struct Name {
    /// Such as key=k_live_123. key=- reads the value from standard input, so that the shell's history lacks it
    // clap does not split it, since its errors quote the argument.
    #[arg(value_name = "ENTRY=VALUE")]
    caller: String,
    /// Its domain
    #[arg(long, default_value = DEFAULT_DOMAIN)]
    domain: String,
}

/// Create a caller, or change the given keys of one
#[derive(Args)]
#[command(after_help = "\
Examples:
  rategate callers set key=k_live_123 customer=42 plan=free --hash
  rategate callers set key=k_live_123 plan=pro
  rategate callers set remote_address=203.0.113.0/24 list=deny --expires-in 2h")]
pub struct Set {
    #[command(flatten)]
    name: Name,
    /// What it adds; [] for nothing
    #[arg(value_name = "KEY=VALUE")]
    adds: Vec<String>,
    /// A key that it is to add no longer; may be repeated
    #[arg(long, value_name = "KEY")]
    unset: Vec<String>,
    /// When it ends, such as 2027-03-01T12:00:00Z, or `never`
    #[arg(long, value_name = "TIME")]
    expires_at: Option<String>,
    /// When it ends, counted from now, such as 2h
    #[arg(long, value_name = "TIME", value_parser = parse_duration, conflicts_with = "expires_at")]
    expires_in: Option<Duration>,
    /// Store only the key's SHA-256 digest
    #[arg(long)]
    hash: bool,
    /// Only say what would change
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    to: ToRules,
}

impl Command {
    pub async fn run(self, prefer_service: bool) -> Result<()> {
        let connect = |to: &ToRules| to.connect(prefer_service);
        let post = |path| Request::new(Method::POST, path, &[]);
        match self {
            Self::List {
                adds,
                only,
                page,
                to,
            } => {
                adds.iter().try_for_each(|item| refuse_joined(item))?;
                let client = connect(&to)?;
                let filter = CallerFilter {
                    domain: only.domain,
                    entry: only.entry,
                    adds,
                    offset: 0,
                    limit: Some(page.lines(client.prints_json())),
                };
                client
                    .show(post("callers/list").body(&filter)?, print_list)
                    .await?;
            }
            Self::Get { name, to } => {
                let request = post("callers/get").body(&name.read()?)?;
                connect(&to)?
                    .show(request, |view| print_table(std::slice::from_ref(view)))
                    .await?;
            }
            Self::Set(set) => {
                let (client, dry_run) = (connect(&set.to)?, set.dry_run);
                let request = post("callers/set").body(&set.into_request()?)?;
                client
                    .show(request, |edited| print_edit(edited, dry_run))
                    .await?;
            }
            Self::Delete { name, dry_run, to } => {
                let caller = name.read()?;
                let request = post("callers/delete").body(&DeleteCaller { caller, dry_run })?;
                connect(&to)?
                    .show(request, |edited| print_edit(edited, dry_run))
                    .await?;
            }
            Self::Import(import) => import.run(&connect(&import.to)?).await?,
            Self::Export { only, to } => {
                let client = connect(&to)?;
                ensure!(
                    !client.prints_json(),
                    "export prints CSV; for JSON, use `callers list --json`"
                );
                let query = [("domain", only.domain), ("entry", only.entry)];
                let request = Request::new(Method::GET, "callers/export", &query);
                raw(client.send(request.unhurried()).await?)?;
            }
        }
        Ok(())
    }
}

impl Name {
    fn read(self) -> Result<CallerName> {
        let advice = "give the caller as ENTRY=VALUE, such as key=k_live_123";
        let (entry, value) = self.caller.split_once('=').context(advice)?;
        let value = match value {
            "-" => io::stdin()
                .lines()
                .next()
                .context("standard input is empty")??,
            value => value.to_owned(),
        };
        Ok(CallerName {
            domain: Some(self.domain),
            entry: entry.to_owned(),
            value,
        })
    }
}

impl Set {
    fn into_request(self) -> Result<SetCaller> {
        refuse_joined(&self.name.caller)?;
        self.adds.iter().try_for_each(|item| refuse_joined(item))?;
        let now = Timestamp::from_second(Timestamp::now().as_second())?;
        let end = self.expires_in.map(|lifetime| now.checked_add(lifetime));
        let replace = self.adds == ["[]"];
        Ok(SetCaller {
            caller: self.name.read()?,
            adds: if replace { Vec::new() } else { self.adds },
            replace,
            unset: self.unset,
            expires_at: end
                .transpose()?
                .map(|end| end.to_string())
                .or(self.expires_at),
            hash: self.hash,
            dry_run: self.dry_run,
        })
    }
}

fn print_list(page: &CallerPage) -> io::Result<()> {
    if page.total == 0 {
        return say("No callers.");
    }
    print_table(&page.callers)?;
    note_rest(page.callers.len(), page.total, "caller");
    Ok(())
}

fn print_table(callers: &[CallerView]) -> io::Result<()> {
    let rows = callers.iter().map(|view| {
        [
            view.domain.clone(),
            format!("{}={}", view.entry, view.value),
            view.state.clone(),
            view.source.clone(),
            view.error
                .clone()
                .unwrap_or_else(|| adds_in_words(&view.adds, view.expires_at)),
        ]
    });
    table(["DOMAIN", "CALLER", "STATE", "SOURCE", "ADDS"], rows)
}

/// It does not repeat the value, since a job's log may keep this line.
fn print_edit(edited: &CallerEdited, dry_run: bool) -> io::Result<()> {
    let adds = adds_in_words(&edited.adds, edited.expires_at);
    warn(&edited.warnings);
    let verb = if dry_run { "would be" } else { "is" };
    say(format_args!("The caller {verb} {}: {adds}", edited.outcome))
}

fn adds_in_words(adds: &[String], end: Option<Timestamp>) -> String {
    let end = end.map_or_default(|end| format!(" (until {})", in_utc(end)));
    match adds {
        [] => format!("[]{end}"),
        _ => as_arguments(adds) + &end,
    }
}
