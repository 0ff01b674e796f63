//! `rategate replay`.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::files::sandbox;
use super::output::{counted, note, print_json, say, table};
use super::page::{Page, note_rest};
use crate::admin::in_utc;
use crate::offline::{CallerCount, ReplayOptions, Report, replay};
use crate::server::key_and_value;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

/// Run an access log through rules, with no server, and show who would be denied
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  rategate replay access.log --rules rules.yaml
  rategate replay access.log.gz --rules new.yaml --against old.yaml
  rategate replay access.json --rules rules.yaml --field key=api_key")]
pub struct Replay {
    /// In Envoy's or nginx's default format, or JSON lines; gzipped or not. `-` is standard input
    log: PathBuf,
    /// The rules to try: a YAML file or a folder of them
    #[arg(long, value_name = "PATH")]
    rules: PathBuf,
    /// Show the callers who fare differently than under these rules
    #[arg(long, value_name = "PATH")]
    against: Option<PathBuf>,
    /// The rules' domain [default: their only one]
    #[arg(long)]
    domain: Option<String>,
    /// Take an entry, or the `time`, from a JSON field of another name; may be repeated
    #[arg(long, value_name = "KEY=FIELD", value_parser = key_and_value)]
    field: Vec<(String, String)>,
    /// How many load balancers of yours are in front of the proxy, each adding to X-Forwarded-For
    #[arg(long, value_name = "N", default_value = "0")]
    trusted_hops: u8,
    #[command(flatten)]
    page: Page,
    /// Print JSON, with every caller
    #[arg(long)]
    json: bool,
}

impl Replay {
    pub fn run(self) -> Result<()> {
        let (new, old) = (
            sandbox(&self.rules)?,
            self.against.as_deref().map(sandbox).transpose()?,
        );
        let options = ReplayOptions {
            domain: self.domain,
            fields: self.field,
            trusted_hops: self.trusted_hops.into(),
        };
        let replayed = (|| {
            let (input, size): (Box<dyn Read>, _) = match self.log.as_os_str() == "-" {
                true => (Box::new(io::stdin().lock()), 0),
                false => (Box::new(File::open(&self.log)?), self.log.metadata()?.len()),
            };
            let (bytes, mut progress) = (Cell::new(0), Progress::new(size));
            let input = Counted(input, &bytes);
            replay(input, new, old, &options, |lines| {
                progress.show(lines, bytes.get())
            })
        })();
        let report = replayed.with_context(|| format!("cannot replay {}", self.log.display()))?;
        match self.json {
            true => print_json(&report)?,
            false => print(&report, self.page.lines(false))?,
        }
        for warning in &report.warnings {
            note(format_args!("warning: {warning}"));
        }
        Ok(())
    }
}

fn print(report: &Report, most: usize) -> io::Result<()> {
    let [from, to] = [report.from, report.to].map(|time| time.map(in_utc).unwrap_or_default());
    let share = |denied: u64| {
        format!(
            "{denied} ({:.1}%)",
            denied as f64 * 100.0 / report.requests as f64
        )
    };
    let before = report
        .against
        .as_ref()
        .map(|old| format!(", against {} before", share(old.denied)));
    say(format_args!(
        "{} from {from} to {to}.",
        counted(report.requests as usize, "request")
    ))?;
    say(format_args!(
        "Denied: {}{}.",
        share(report.denied),
        before.unwrap_or_default()
    ))?;
    if report.refused > 0 {
        let requests = counted(report.refused as usize, "request");
        say(format_args!(
            "Left out: {requests} that a proxy refuses as malformed."
        ))?;
    }
    say("")?;
    if report.rules.is_empty() {
        say("No rule applies to any request.")?;
    } else {
        let rows = report.rules.iter().take(most).map(|counts| {
            let mode = if counts.shadow { "shadow" } else { "enforce" };
            let [requests, denied, callers] =
                [counts.requests, counts.denied, counts.callers].map(|n| n.to_string());
            [counts.rule.clone(), mode.into(), requests, denied, callers]
        });
        table(
            ["RULE", "MODE", "REQUESTS", "DENIED", "CALLERS DENIED"],
            rows,
        )?;
        note_rest(most, report.rules.len(), "rule");
    }
    match &report.against {
        None => print_callers(["CALLER", "RULE", "DENIED"], &report.callers, most),
        Some(old) if old.newly_denied.is_empty() && old.newly_allowed.is_empty() => {
            say("")?;
            say("No caller is denied more or less often than before.")
        }
        Some(old) => {
            print_callers(
                ["NEWLY DENIED", "BY RULE", "REQUESTS"],
                &old.newly_denied,
                most,
            )?;
            print_callers(
                ["NEWLY ALLOWED", "WAS DENIED BY", "REQUESTS"],
                &old.newly_allowed,
                most,
            )
        }
    }
}

fn print_callers(titles: [&str; 3], callers: &[CallerCount], most: usize) -> io::Result<()> {
    if callers.is_empty() {
        return Ok(());
    }
    let rows = callers.iter().take(most).map(|row| {
        let caller = if row.caller.is_empty() {
            "(all callers)"
        } else {
            &row.caller
        };
        [
            caller.to_owned(),
            row.rule.clone(),
            row.requests.to_string(),
        ]
    });
    say("")?;
    table(titles, rows)?;
    note_rest(most, callers.len(), "caller");
    Ok(())
}

/// Counts the bytes as they are in the file, before any are unzipped.
struct Counted<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.update(|sum| sum + count as u64);
        Ok(count)
    }
}

/// One line on a terminal, which is written over and, at the end, erased.
struct Progress {
    /// 0 if the log's size is not known.
    size: u64,
    /// `None` if there is no terminal.
    shown_at: Option<Instant>,
}

impl Progress {
    const ERASE: &str = "\r\x1b[K";

    fn new(size: u64) -> Self {
        Self {
            size,
            shown_at: io::stderr().is_terminal().then(Instant::now),
        }
    }

    fn show(&mut self, lines: u64, bytes: u64) {
        if self
            .shown_at
            .is_some_and(|at| at.elapsed() >= PROGRESS_INTERVAL)
        {
            self.shown_at = Some(Instant::now());
            let share = (bytes * 100)
                .checked_div(self.size)
                .map(|share| format!(", {}%", share.min(100)));
            let _ = write!(
                io::stderr(),
                "{}Read {lines} lines{}",
                Self::ERASE,
                share.unwrap_or_default()
            );
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.shown_at.is_some() {
            let _ = io::stderr().write_all(Self::ERASE.as_bytes());
        }
    }
}
