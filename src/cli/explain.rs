//! `rategate explain`, `reset` and `grant`.

use std::io;
use std::path::PathBuf;

use anyhow::{Result, bail};
use hyper::Method;

use super::client::{Request, ToService};
use super::costs::Costs;
use super::edit::Author;
use super::files;
use super::output::{note, print_json, say, seconds, table};
use crate::admin::{self, Explanation, Granted, Question, Refilled, in_utc};

const NO_REDIS: &str = "This service has no Redis, so other replicas keep their own buckets.";

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub(super) struct Call {
    /// ROUTE KEY, or a descriptor's entries as KEY=VALUE
    #[arg(required = true, value_name = "CALL")]
    words: Vec<String>,
    /// With ROUTE KEY: a further entry; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    attr: Vec<String>,
    /// The rules' domain
    #[arg(long, default_value = crate::engine::rules::DEFAULT_DOMAIN)]
    domain: String,
}

impl Call {
    pub fn question(self) -> Result<Question> {
        let (route, key, entries) = match self.words.as_slice() {
            [] => (None, None, &self.words[..]),
            [first, ..] if first.contains('=') && !first.starts_with('/') => {
                (None, None, &self.words[..])
            }
            [route, key, attributes @ ..] => (Some(route.clone()), Some(key.clone()), attributes),
            _ => bail!("give ROUTE KEY, or entries as KEY=VALUE"),
        };
        Ok(Question {
            domain: Some(self.domain),
            route,
            key,
            entries: [entries, &self.attr].concat(),
            ..Question::default()
        })
    }
}

/// Show the rules that apply to a call, and why others do not; exits 1 if it would be denied
#[derive(clap::Args)]
#[command(after_help = "\
It charges nothing.

Examples:
  rategate explain orders alice --attr plan=pro
  rategate explain --domain edge route=api user=alice      a descriptor of Envoy's
  rategate explain orders alice --rules rules.yaml         with no server")]
pub struct Explain {
    #[command(flatten)]
    call: Call,
    #[command(flatten)]
    costs: Costs,
    /// Ask no server: use the rules and callers of this file or folder, with full buckets
    #[arg(long, value_name = "PATH")]
    rules: Option<PathBuf>,
    #[command(flatten)]
    to: ToService,
}

impl Explain {
    pub async fn run(self) -> Result<bool> {
        let (cost, costs) = self.costs.split()?;
        let question = Question {
            cost,
            costs,
            ..self.call.question()?
        };
        if let Some(path) = &self.rules {
            let explanation = files::sandbox(path)?.explain(&question).await?;
            match self.to.json {
                true => print_json(&explanation)?,
                false => print_explanation(&explanation)?,
            }
            return Ok(explanation.allowed);
        }
        let request = Request::new(Method::POST, "explain", &[]).body(&question)?;
        Ok(self
            .to
            .connect()?
            .show(request, print_explanation)
            .await?
            .allowed)
    }
}

fn warn(warning: Option<&str>) {
    if let Some(warning) = warning {
        note(format_args!("warning: {warning}"));
    }
}

fn print_explanation(explanation: &Explanation) -> io::Result<()> {
    let verdict = if explanation.allowed {
        "allowed"
    } else {
        "denied"
    };
    let why = match (explanation.applying.is_empty(), explanation.degraded) {
        (true, _) => ": no rule applies",
        (_, true) => " (degraded: decided without Redis)",
        _ => "",
    };
    say(format_args!("The call would be {verdict}{why}."))?;
    if !explanation.lookups.is_empty() {
        say("")?;
        let rows = explanation.lookups.iter().map(|lookup| {
            let mut adds = match (lookup.found, lookup.adds.is_empty()) {
                (false, _) => "nothing: no caller has this value".to_owned(),
                (true, true) => "nothing".to_owned(),
                (true, false) => lookup.adds.join(" "),
            };
            if !lookup.replaces.is_empty() {
                adds += &format!(" (in place of the call's {})", lookup.replaces.join(", "));
            }
            [lookup.entry.clone(), adds]
        });
        table(["LOOKED UP", "ADDS"], rows)?;
    }
    if !explanation.applying.is_empty() {
        say("")?;
        let rows = explanation.applying.iter().map(|rule| {
            let left = rule
                .remaining
                .zip(rule.limit)
                .map(|(left, limit)| format!("{left} of {limit}"));
            let left = rule.balance.clone().or(left);
            let [left, wait] =
                [left, rule.retry_after.map(seconds)].map(|cell| cell.unwrap_or("-".into()));
            [
                rule.rule.clone(),
                rule.verdict.clone(),
                left,
                wait,
                rule.words.clone(),
            ]
        });
        table(["RULE", "VERDICT", "LEFT", "WAIT", "LIMIT"], rows)?;
    }
    if !explanation.misses.is_empty() {
        say("")?;
        let rows = explanation
            .misses
            .iter()
            .map(|miss| [miss.rule.clone(), miss.why.clone()]);
        table(["NOT APPLYING", "WHY"], rows)?;
    }
    Ok(())
}

/// Refill one caller's buckets, on every replica; exits 1 if nothing was in use
#[derive(clap::Args)]
#[command(after_help = "\
Buckets that other callers share are left alone, unless --rule names one.

Examples:
  rategate reset orders alice
  rategate reset --domain edge user=alice --rule api-user")]
pub struct Reset {
    #[command(flatten)]
    call: Call,
    /// Refill this rule's bucket alone
    #[arg(long, value_name = "NAME")]
    rule: Option<String>,
    #[command(flatten)]
    author: Author,
    #[command(flatten)]
    to: ToService,
}

impl Reset {
    pub async fn run(self) -> Result<bool> {
        let reset = admin::Reset {
            call: Some(self.call.question()?),
            rule: self.rule,
            bucket: None,
        };
        let request = Request::new(Method::POST, "reset", &[self.author.query()]).body(&reset)?;
        let print = |done: &Refilled| {
            for cleared in &done.cleared {
                let usage = match cleared.used {
                    Some(used) => format!("{used} of {} tokens were in use", cleared.limit),
                    None => "Redis did not say how much was in use".to_owned(),
                };
                say(format_args!("refilled: {} ({usage})", cleared.rule))?;
            }
            for rule in &done.unused {
                say(format_args!("nothing in use: {rule}"))?;
            }
            for rule in &done.shared {
                say(format_args!(
                    "left alone: {rule}, which other callers share (--rule {rule} refills it)"
                ))?;
            }
            for rule in &done.slots {
                say(format_args!(
                    "left alone: {rule}, whose slots end when they are settled or expire"
                ))?;
            }
            done.blocked_by
                .iter()
                .try_for_each(|rule| say(format_args!("still blocked by: {rule}")))?;
            if done.refilled.is_empty() && !done.unused.is_empty() {
                note(
                    "Nothing was cleared: this caller has no tokens in use.\n\
                     Values are compared byte for byte; `rategate top` shows them as they arrived.",
                );
            }
            warn(done.warning.as_deref());
            warn(done.unconfirmed.as_deref());
            if !done.on_every_replica {
                note(NO_REDIS);
            }
            Ok(())
        };
        Ok(!self
            .to
            .connect()?
            .show(request, print)
            .await?
            .refilled
            .is_empty())
    }
}

/// Give one caller more than their limit, until it is used or the window ends
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  rategate grant orders alice --rule monthly --amount 10000
  rategate grant --domain edge route=api key=k_live_123 --rule monthly --amount 10000
  rategate grant orders alice --rule monthly --amount -10000      take it back")]
pub struct Grant {
    #[command(flatten)]
    call: Call,
    /// The rule to give more of
    #[arg(long, value_name = "NAME")]
    rule: String,
    /// How much more, in the rule's unit; it adds to any earlier grant
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    amount: i64,
    #[command(flatten)]
    author: Author,
    #[command(flatten)]
    to: ToService,
}

impl Grant {
    pub async fn run(self) -> Result<()> {
        let grant = admin::Grant {
            call: self.call.question()?,
            rule: self.rule,
            amount: self.amount,
        };
        let request = Request::new(Method::POST, "grant", &[self.author.query()]).body(&grant)?;
        let print = |done: &Granted| {
            let Granted {
                rule,
                granted,
                remaining,
                ..
            } = done;
            let until = done.ends_at.map_or("it is used".into(), in_utc);
            say(format_args!(
                "{rule}: {granted} granted in all, until {until}; {remaining} left"
            ))?;
            warn(done.warning.as_deref());
            if !done.on_every_replica {
                note(NO_REDIS);
            }
            Ok(())
        };
        self.to.connect()?.show(request, print).await.map(drop)
    }
}
