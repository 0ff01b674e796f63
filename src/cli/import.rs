//! `rategate callers import`.

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hyper::Method;

use super::adds::refuse_joined;
use super::client::{Client, Request, ToRules};
use super::output::{counted, note, say, warn};
use crate::admin::{Imported, MAX_CSV_BYTES, Progress};

/// How many of a file's entries, keys or domains the report names.
const NAMED: usize = 10;

/// Write a CSV file's callers to Postgres, in one transaction
#[derive(clap::Args)]
#[command(after_help = "\
The header names the entry and then the added keys, as in key,customer,plan.
The columns domain and expires_at are optional. A caller keeps the keys that the import does not name.

Examples:
  rategate callers import customers.csv --hash
  rategate callers import deny.txt list=deny --entry remote_address --prune")]
pub struct Import {
    /// A CSV file, or - for standard input
    file: PathBuf,
    /// What every row adds besides its columns
    #[arg(value_name = "KEY=VALUE")]
    adds: Vec<String>,
    /// The entry: the column of this name, or else the first; a plain list then needs no header
    #[arg(long)]
    entry: Option<String>,
    /// The callers' domain [default: the column `domain`, or else default]
    #[arg(long)]
    domain: Option<String>,
    /// Take the import's keys off the callers that the file lacks, and delete those with none left; with KEY=VALUE, only off those that add that
    #[arg(long)]
    prune: bool,
    /// Store only the SHA-256 digests of keys
    #[arg(long)]
    hash: bool,
    /// Only say what would change
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    pub to: ToRules,
}

impl Import {
    pub async fn run(&self, client: &Client) -> Result<()> {
        let is_item = |item: &String| item.contains('=') && !item.contains('\n');
        ensure!(
            self.adds.iter().all(is_item),
            "give one file, and then only KEY=VALUE"
        );
        self.adds.iter().try_for_each(|item| refuse_joined(item))?;
        let path = self.file.display();
        let csv = self.read().with_context(|| format!("cannot read {path}"))?;
        ensure!(
            csv.len() <= MAX_CSV_BYTES,
            "{path} is larger than {} MB; import it in parts",
            MAX_CSV_BYTES >> 20
        );
        let query = [
            ("domain", self.domain.clone()),
            ("entry", self.entry.clone()),
            ("adds", Some(self.adds.join("\n"))),
            ("prune", Some(self.prune.to_string())),
            ("hash", Some(self.hash.to_string())),
            ("dry_run", Some(self.dry_run.to_string())),
        ];
        let request = Request::new(Method::POST, "callers/import", &query);
        let imported = client.show(request.bytes(csv).unhurried(), |imported| {
            self.print(imported)
        });
        tokio::select! {
            biased;
            never = report_progress(client) => match never {},
            imported = imported => imported.map(drop),
        }
    }

    fn read(&self) -> io::Result<Vec<u8>> {
        let source: Box<dyn Read> = match self.file.to_str() {
            Some("-") => Box::new(io::stdin()),
            _ => Box::new(File::open(&self.file)?),
        };
        let mut csv = Vec::new();
        source
            .take(MAX_CSV_BYTES as u64 + 1)
            .read_to_end(&mut csv)?;
        Ok(csv)
    }

    /// It names the entry and the keys, so that a header that was misread shows.
    fn print(&self, imported: &Imported) -> io::Result<()> {
        let Imported {
            added,
            changed,
            unchanged,
            removed,
            left_alone,
            ..
        } = *imported;
        if !imported.entries.is_empty() {
            say(format_args!(
                "Entry: {}. Adds: {}. Domain: {}.",
                listed(&imported.entries),
                listed(self.adds.iter().chain(&imported.keys)),
                listed(&imported.domains)
            ))?;
        }
        let end = if self.dry_run {
            "; a dry run, so nothing was written"
        } else {
            ""
        };
        say(format_args!(
            "{added} added, {changed} changed, {unchanged} unchanged, {removed} removed{end}."
        ))?;
        warn(&imported.warnings);
        if left_alone > 0 {
            let callers = counted(left_alone, "caller");
            note(format_args!(
                "Left alone: {callers} that the file lacks; see --prune."
            ));
        }
        Ok(())
    }
}

fn listed<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    let mut names = names.into_iter().map(String::as_str);
    let mut shown = Vec::from_iter(names.by_ref().take(NAMED));
    shown.extend(names.next().map(|_| "…"));
    shown.join(", ")
}

async fn report_progress(client: &Client) -> Infallible {
    let start = Instant::now();
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        // If the service is in trouble, the import itself will say so.
        let progress = client
            .fetch(Request::new(Method::GET, "callers/import", &[]))
            .await;
        let Progress { stage, done, total } = progress.unwrap_or_default();
        let said = match (stage, total) {
            (None, _) => "waiting".to_owned(),
            (Some(stage), None) => format!("{stage}: {}", counted(done, "row")),
            (Some(stage), Some(total)) => format!("{stage}: {done} of {}", counted(total, "row")),
        };
        note(format_args!(
            "{:4.0}s  {said}",
            start.elapsed().as_secs_f64()
        ));
    }
}
