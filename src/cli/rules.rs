//! `rategate rules`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::{Args, Subcommand};
use hyper::Method;

use super::client::{Request, ToRules};
use super::edit::{Edit, Name, print_changes, print_edit, print_page_of_edit};
use super::files::{self, Convert, Validate};
use super::output::{counted, note, raw, say, table};
use super::page::{Page, note_rest};
use super::set::Set;
use crate::admin::{Apply, Edited, Prune, Revisions, Rollback, RulePage, RuleView, Rules, in_utc};
use crate::source::yaml;

/// From this many rules on, `apply` says how it is getting on.
const MANY_RULES: usize = 5_000;

#[derive(Subcommand)]
pub enum Command {
    /// List the rules of every source
    #[command(
        after_help = "Examples:\n  rategate rules list\n  rategate rules list acme --domain edge --json"
    )]
    List {
        /// Only rules with this text in the name, the domain or a term
        search: Option<String>,
        /// Only this domain's rules
        #[arg(long)]
        domain: Option<String>,
        #[command(flatten)]
        page: Page,
        #[command(flatten)]
        to: ToRules,
    },
    /// Show one rule
    #[command(after_help = "Example:\n  rategate rules get orders")]
    Get {
        #[command(flatten)]
        rule: Name,
        #[command(flatten)]
        to: ToRules,
    },
    Set(Box<Set>),
    /// Delete one rule
    #[command(after_help = "Example:\n  rategate rules delete acme")]
    Delete {
        #[command(flatten)]
        rule: Name,
        /// Fail unless the rule is still at this version, which `rules get` shows
        #[arg(long, value_name = "VERSION")]
        if_version: Option<String>,
        #[command(flatten)]
        edit: Edit,
    },
    /// Print the rules in Postgres as YAML
    #[command(after_help = "Example:\n  rategate rules export > rules.yaml")]
    Export {
        #[command(flatten)]
        to: ToRules,
    },
    /// Write a file's or a folder's rules to Postgres, in one transaction
    #[command(
        after_help = "Examples:\n  rategate rules apply rules.yaml\n  rategate rules apply rules/ --prune --dry-run"
    )]
    Apply {
        #[command(flatten)]
        files: Wanted,
        #[command(flatten)]
        edit: Edit,
    },
    /// Show what `apply` would change; exits 1 if there is anything
    #[command(after_help = "Example:\n  rategate rules diff rules.yaml --prune")]
    Diff {
        #[command(flatten)]
        files: Wanted,
        #[command(flatten)]
        to: ToRules,
    },
    Validate(Validate),
    Convert(Convert),
    /// Show who changed which rule, and who reset or granted what, the newest first
    #[command(
        after_help = "Examples:\n  rategate rules history\n  rategate rules history orders --limit 5"
    )]
    History {
        /// Only changes to rules of this name
        name: Option<String>,
        /// Only changes in this domain
        #[arg(long)]
        domain: Option<String>,
        /// Only what is older than this revision
        #[arg(long, value_name = "REVISION")]
        before: Option<i64>,
        /// Only what is older than this time, such as 2027-01-31T12:00:00Z
        #[arg(long, value_name = "TIME")]
        until: Option<jiff::Timestamp>,
        /// How many revisions, and how many resets and grants
        #[arg(long, value_name = "N", default_value = "20", value_parser = clap::value_parser!(u8).range(1..=200))]
        limit: u8,
        #[command(flatten)]
        to: ToRules,
    },
    /// Undo the changes of one revision, and leave all others as they are
    #[command(after_help = "Example:\n  rategate rules rollback 42")]
    Rollback {
        /// Its number, from `rules history`
        revision: i64,
        #[command(flatten)]
        page: Page,
        #[command(flatten)]
        edit: Edit,
    },
}

#[derive(Args)]
#[command(about = None, long_about = None)]
pub struct Wanted {
    /// A YAML file, or a folder of them
    path: PathBuf,
    /// Delete the other rules of the domains that the files name
    #[arg(long)]
    prune: bool,
    /// With --prune: of all other domains too
    #[arg(long, requires = "prune")]
    all_domains: bool,
    #[command(flatten)]
    page: Page,
}

impl Command {
    /// False for an answer of "no".
    pub async fn run(self, prefer_service: bool) -> Result<bool> {
        let connect = |to: &ToRules| to.connect(prefer_service);
        let get = |path, query: &[_]| Request::new(Method::GET, path, query);
        // Scripts search and save what `list` and `diff` print.
        let is_piped = !io::stdout().is_terminal();
        match self {
            Self::List {
                search,
                domain,
                page,
                to,
            } => {
                let client = connect(&to)?;
                let lines = page.lines(is_piped || client.prints_json());
                let query = [
                    ("search", search),
                    ("domain", domain),
                    ("limit", Some(lines.to_string())),
                ];
                client.show(get("rules", &query), print_list).await?;
            }
            Self::Get { rule, to } => drop(
                connect(&to)?
                    .show(get("rule", &rule.query()), print_rule)
                    .await?,
            ),
            Self::Set(set) => set.run(&connect(&set.edit.to)?).await?,
            Self::Delete {
                rule,
                if_version,
                edit,
            } => {
                let query = [&rule.query()[..], &edit.query(), &[("version", if_version)]].concat();
                connect(&edit.to)?
                    .show(Request::new(Method::DELETE, "rule", &query), print_edit)
                    .await?;
            }
            Self::Export { to } => {
                let print = |all: &Rules| raw(yaml::write(&all.rules));
                connect(&to)?.show(get("export", &[]), print).await?;
            }
            Self::Apply { files, edit } => {
                let lines = files.page.lines(false);
                files.apply(&edit, prefer_service, lines).await?;
            }
            Self::Diff { files, to } => {
                let edit = Edit {
                    dry_run: true,
                    author: Default::default(),
                    to,
                };
                let lines = files.page.lines(is_piped);
                let edited = files.apply(&edit, prefer_service, lines).await?;
                return Ok(edited.changes.is_empty());
            }
            Self::Validate(validate) => return validate.run(),
            Self::Convert(convert) => convert.run()?,
            Self::History {
                name,
                domain,
                before,
                until,
                limit,
                to,
            } => {
                let (before, limit) = (before.map(|n| n.to_string()), Some(limit.to_string()));
                let query = [
                    ("name", name),
                    ("domain", domain),
                    ("before", before),
                    ("until", until.map(|time| time.to_string())),
                    ("limit", limit),
                ];
                connect(&to)?
                    .show(get("history", &query), print_history)
                    .await?;
            }
            Self::Rollback {
                revision,
                page,
                edit,
            } => {
                let request = Request::new(Method::POST, "rollback", &edit.query())
                    .body(&Rollback { revision })?;
                let print = |edited: &_| print_page_of_edit(edited, page.lines(false));
                connect(&edit.to)?.show(request, print).await?;
            }
        }
        Ok(true)
    }
}

impl Wanted {
    async fn apply(&self, edit: &Edit, prefer_service: bool, lines: usize) -> Result<Edited> {
        let (start, client) = (Instant::now(), edit.to.connect(prefer_service)?);
        let files = files::read_for_postgres(&self.path)?;
        let prune = match (self.prune, self.all_domains) {
            (false, _) => Prune::Nowhere,
            (true, false) => Prune::NamedDomains,
            (true, true) => Prune::AllDomains,
        };
        let rules = files
            .definitions
            .iter()
            .map(|definition| definition.spec.clone())
            .collect();
        let apply = Apply {
            rules,
            domains: files.domains.clone(),
            prune,
        };
        let count = apply.rules.len();
        let progress = async {
            let mut stage = format!("read {count} rules");
            loop {
                if count >= MANY_RULES {
                    note(format_args!(
                        "{:4.1}s  {stage}",
                        start.elapsed().as_secs_f64()
                    ));
                }
                stage = format!(
                    "{} Postgres",
                    if edit.dry_run {
                        "comparing with"
                    } else {
                        "writing to"
                    }
                );
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        };
        let request = Request::new(Method::POST, "apply", &edit.query()).body(&apply)?;
        let edited = tokio::select! {
            biased;
            never = progress => never,
            edited = client.show(request, |edited| print_page_of_edit(edited, lines)) => edited,
        };
        let edited =
            edited.map_err(|error| files::locate_faults(&files).map_or(error, Into::into))?;
        if edited.left_alone > 0 && apply.prune != Prune::AllDomains {
            let flags = if self.prune {
                "--all-domains"
            } else {
                "--prune"
            };
            note(format_args!(
                "Left alone: {} that the files lack; see {flags}.",
                counted(edited.left_alone, "rule")
            ));
        }
        Ok(edited)
    }
}

fn print_list(page: &RulePage) -> io::Result<()> {
    let rows = page.rules.iter().map(|view| {
        let limit = view.error.as_ref().unwrap_or(&view.words).clone();
        [
            view.rule.domain().to_owned(),
            view.rule.name.clone(),
            view.state.clone(),
            view.source.clone(),
            limit,
        ]
    });
    table(["DOMAIN", "NAME", "STATE", "SOURCE", "LIMIT"], rows)?;
    note_rest(page.rules.len(), page.total, "rule");
    Ok(())
}

/// As a rule file.
fn print_rule(view: &RuleView) -> io::Result<()> {
    say(format_args!("# {}", view.words))?;
    let access = if view.editable { "" } else { ", read-only" };
    say(format_args!(
        "# From {}{access}; state {}; version {}",
        view.source, view.state, view.version
    ))?;
    view.error
        .iter()
        .try_for_each(|error| say(format_args!("# {error}")))?;
    raw(yaml::write(std::slice::from_ref(&view.rule)))
}

fn print_history(history: &Revisions) -> io::Result<()> {
    if history.revisions.is_empty() {
        say("No revisions.")?;
    }
    for revision in &history.revisions {
        let (number, at, author) = (revision.revision, in_utc(revision.at), &revision.author);
        say(format_args!("Revision {number}, {at}, by {author}"))?;
        print_changes(&revision.changes)?;
        match revision.count as usize - revision.changes.len() {
            0 => say("")?,
            more => raw(format!("  and {}\n\n", counted(more, "other change")))?,
        }
    }
    match history.adjustments.as_deref() {
        None => note("Resets and grants are left out: rategate.adjustments cannot be read."),
        Some([]) => {}
        Some(adjustments) => table(
            ["WHEN", "WHO", "DID", "DOMAIN", "RULES", "CALLER"],
            adjustments.iter().map(|made| {
                let amount = made.amount.map_or_default(|amount| format!(" {amount}"));
                [
                    in_utc(made.at),
                    made.author.clone(),
                    made.action.clone() + &amount,
                    made.domain.clone().unwrap_or_default(),
                    made.rules.join(", "),
                    made.caller.clone(),
                ]
            }),
        )?,
    }
    Ok(())
}
