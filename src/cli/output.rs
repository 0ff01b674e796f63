//! Writing to the terminal. Whatever a rule, a caller or a server says stays text.

use std::fmt::Display;
use std::io::{self, Write};

use tabwriter::TabWriter;

use crate::stats::printable;

fn safe(text: impl Display) -> String {
    printable(text.to_string(), usize::MAX)
}

/// One line on standard output.
pub fn say(line: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{}", safe(line))
}

/// Lines on standard error.
pub fn note(text: impl Display) {
    for line in text.to_string().lines() {
        let _ = writeln!(io::stderr(), "{}", safe(line));
    }
}

pub fn warn(warnings: &[String]) {
    for warning in warnings {
        note(format_args!("warning: {warning}"));
    }
}

/// For a format that does its own escaping.
pub fn raw(bytes: impl AsRef<[u8]>) -> io::Result<()> {
    io::stdout().write_all(bytes.as_ref())
}

pub fn print_json(value: &impl serde::Serialize) -> io::Result<()> {
    raw(serde_json::to_string(value)? + "\n")
}

/// Aligns the columns, under `titles` unless they are all empty.
pub fn table<const N: usize>(
    titles: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let titles = titles
        .iter()
        .any(|title| !title.is_empty())
        .then(|| titles.map(str::to_owned));
    let mut aligned = TabWriter::new(io::BufWriter::new(io::stdout())).minwidth(0);
    for row in titles.into_iter().chain(rows) {
        writeln!(aligned, "{}", row.map(safe).join("\t").trim_end())?;
    }
    aligned.flush()?;
    aligned
        .into_inner()
        .map_err(|error| error.error().kind())?
        .flush()
}

/// As after `| head`, which needs no message.
pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

pub fn seconds(seconds: f64) -> String {
    match seconds.ceil() as u64 {
        ..60 => format!("{}s", (seconds * 10.0).ceil() / 10.0),
        whole @ ..3600 => format!("{}m{}s", whole / 60, whole % 60),
        whole => format!("{}h{}m", whole / 3600, whole % 3600 / 60),
    }
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
