//! The arguments and the output that the commands which edit rules share.

use std::io;

use clap::Args;

use super::client::ToRules;
use super::output::{counted, say, table, warn};
use super::page::note_rest;
use crate::admin::{Change, Edited};
use crate::engine::rules::DEFAULT_DOMAIN;

#[derive(Args)]
#[command(about = None, long_about = None)]
pub struct Name {
    /// The rule's name
    pub name: String,
    /// Its domain
    #[arg(long, default_value = DEFAULT_DOMAIN)]
    pub domain: String,
}

#[derive(Args)]
#[command(about = None, long_about = None)]
pub struct Edit {
    /// Only say what would change
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub author: Author,
    #[command(flatten)]
    pub to: ToRules,
}

#[derive(Args, Default)]
#[command(about = None, long_about = None)]
pub struct Author {
    /// For the history, unless the token is a user's own [default: $USER]
    #[arg(long, env = "RATEGATE_AUTHOR", value_name = "NAME")]
    author: Option<String>,
}

impl Author {
    pub fn query(&self) -> (&'static str, Option<String>) {
        let author = self.author.clone().or_else(|| std::env::var("USER").ok());
        ("author", author.or(Some("CLI".into())))
    }
}

impl Name {
    pub fn query(&self) -> [(&'static str, Option<String>); 2] {
        [
            ("domain", Some(self.domain.clone())),
            ("name", Some(self.name.clone())),
        ]
    }
}

impl Edit {
    pub fn query(&self) -> [(&'static str, Option<String>); 2] {
        [
            self.author.query(),
            ("dry_run", Some(self.dry_run.to_string())),
        ]
    }
}

/// For an edit of one rule.
pub fn print_edit(edited: &Edited) -> io::Result<()> {
    print_page_of_edit(edited, usize::MAX)
}

pub fn print_page_of_edit(edited: &Edited, lines: usize) -> io::Result<()> {
    let Edited {
        changes, warnings, ..
    } = edited;
    print_changes(&changes[..lines.min(changes.len())])?;
    note_rest(lines, changes.len(), "change");
    warn(&warnings[..lines.min(warnings.len())]);
    note_rest(lines, warnings.len(), "warning");
    match (counted(edited.changes.len(), "change"), edited.revision) {
        _ if edited.changes.is_empty() => say("No changes."),
        (count, None) => say(format_args!("{count}, not made.")),
        (count, Some(number)) => say(format_args!(
            "{count}, as revision {number}. To undo: rategate rules rollback {number}"
        )),
    }
}

pub fn print_changes(changes: &[Change]) -> io::Result<()> {
    let rows = changes.iter().map(|change| {
        let sign = match (&change.before, &change.after) {
            (None, Some(_)) => '+',
            (Some(_), None) => '-',
            _ => '~',
        };
        [
            format!("{sign} {}", change.domain),
            change.name.clone(),
            change.summary.clone(),
        ]
    });
    table(["", "", ""], rows)
}
