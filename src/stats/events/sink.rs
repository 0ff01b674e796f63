//! Where events are written.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use metrics::counter;
use serde::Serialize;
use tokio::sync::mpsc::Receiver;
use tokio::time::sleep;

use super::event::Event;
use crate::source::in_background;
use crate::source::postgres::{Database, EventTable};

const RETRY_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PRUNE_PAUSE: Duration = Duration::from_mins(1);

#[derive(Clone)]
pub enum Sink {
    Stdout,
    File(PathBuf),
    Postgres {
        database: Database,
        retention: Duration,
    },
}

#[derive(Serialize)]
struct Row<'a> {
    #[serde(flatten)]
    event: &'a Event,
    digests: &'a [i64],
}

/// Counts each failure of some work, and logs only the first of a run.
struct Failures {
    work: &'static str,
    is_failing: bool,
}

impl Sink {
    /// Fails if the file cannot be written now.
    pub fn file(path: PathBuf) -> io::Result<Self> {
        open(&path).map(|_| Self::File(path))
    }

    /// Returns once `batches` is closed and all of them are written.
    pub(super) async fn write(self, batches: Receiver<Vec<Event>>) {
        match self {
            Self::Stdout => write_lines(None, batches).await,
            Self::File(path) => write_lines(Some(path), batches).await,
            Self::Postgres {
                database,
                retention,
            } => {
                tokio::spawn(keep_pruning(database.clone(), retention));
                write_rows(EventTable::new(database), batches).await;
            }
        }
    }
}

/// A batch that fails is dropped. Part of it may have been written, and would then be there twice.
async fn write_lines(file: Option<PathBuf>, mut batches: Receiver<Vec<Event>>) {
    let mut failures = Failures::of("write events");
    while let Some(batch) = batches.recv().await {
        let (file, count) = (file.clone(), occurrences(&batch));
        let written = in_background(move || append(file.as_deref(), &batch)).await;
        failures.note(&written);
        count_as(
            if written.is_ok() {
                "written"
            } else {
                "dropped"
            },
            count,
        );
    }
}

/// The file is opened for each batch, so it can be rotated with no signal.
fn append(file: Option<&Path>, batch: &[Event]) -> io::Result<()> {
    let mut lines = Vec::new();
    for event in batch {
        serde_json::to_writer(&mut lines, event)?;
        lines.push(b'\n');
    }
    match file {
        Some(path) => open(path)?.write_all(&lines),
        None => io::stdout().write_all(&lines),
    }
}

/// Events name callers, so other users may not read a new file.
fn open(path: &Path) -> io::Result<File> {
    OpenOptions::new()
        .append(true)
        .create(true)
        .mode(0o640)
        .open(path)
}

async fn write_rows(mut table: EventTable, mut batches: Receiver<Vec<Event>>) {
    let mut failures = Failures::of("write events");
    while let Some(batch) = batches.recv().await {
        let mut rows = Vec::new();
        for event in &batch {
            let digests = &event.digests;
            rows.push(Row { event, digests });
        }
        let result = loop {
            let written = table.append(&rows).await;
            failures.note(&written);
            match written {
                Ok(()) => break "written",
                Err(error) if error.is_about_the_data() => break "dropped",
                Err(_) => sleep(RETRY_PAUSE).await,
            }
        };
        count_as(result, occurrences(&batch));
    }
}

async fn keep_pruning(database: Database, retention: Duration) {
    let mut failures = Failures::of("delete old events");
    loop {
        // The first pause lets the rules' source create the schema.
        sleep(retention.clamp(RETRY_PAUSE, LONGEST_PRUNE_PAUSE)).await;
        failures.note(&EventTable::new(database.clone()).prune(retention).await);
    }
}

fn occurrences(batch: &[Event]) -> u64 {
    batch.iter().map(|event| event.count).sum()
}

pub(super) fn count_as(result: &'static str, count: u64) {
    counter!("rategate_events_total", "result" => result).increment(count);
}

impl Failures {
    fn of(work: &'static str) -> Self {
        counter!("rategate_event_sink_errors_total").increment(0);
        let is_failing = false;
        Self { work, is_failing }
    }

    fn note(&mut self, result: &Result<(), impl std::fmt::Display>) {
        match (result, self.is_failing) {
            (Err(error), false) => tracing::warn!(%error, "cannot {}", self.work),
            (Ok(()), true) => tracing::info!("can {} again", self.work),
            _ => {}
        }
        self.is_failing = result.is_err();
        counter!("rategate_event_sink_errors_total").increment(self.is_failing.into());
    }
}
