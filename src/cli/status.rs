//! `rategate top`, `unmatched` and `status`: what the replicas see.

use anyhow::Result;
use hyper::Method;

use super::client::{Request, ToService};
use super::output::{counted, say, seconds, table, warn};
use crate::admin::{Coverage, Status, TopCallers, TopSearch, UnmatchedShapes, in_utc};

/// Show the busiest and the most denied callers of each rule, over the last minutes
#[derive(clap::Args)]
#[command(after_help = "\
Denials include those that a shadow rule would make. Counts are estimates once a rule is busy.

Examples:
  rategate top
  rategate top --rule orders --limit 20
  rategate top --caller acme")]
pub struct Top {
    /// Only the callers whose entries have this text in them
    #[arg(long, value_name = "TEXT")]
    caller: Option<String>,
    /// Only this domain's rules
    #[arg(long)]
    domain: Option<String>,
    /// Only the rule of this name
    #[arg(long, value_name = "NAME")]
    rule: Option<String>,
    /// How many of the busiest, and of the most denied
    #[arg(long, value_name = "N", default_value = "5")]
    limit: usize,
    #[command(flatten)]
    to: ToService,
}

impl Top {
    pub async fn run(self) -> Result<()> {
        let nothing = match (&self.caller, self.domain.is_some() || self.rule.is_some()) {
            (Some(_), _) => "no calls from such a caller",
            (None, true) => "no calls under a rule of that name and domain",
            (None, false) => "no calls",
        };
        let request = if self.caller.is_some() {
            Request::new(Method::POST, "top", &[]).body(&TopSearch {
                caller: self.caller,
                domain: self.domain,
                rule: self.rule,
                limit: Some(self.limit),
            })?
        } else {
            let limit = Some(self.limit.to_string());
            let query = [
                ("domain", self.domain),
                ("rule", self.rule),
                ("limit", limit),
            ];
            Request::new(Method::GET, "top", &query)
        };
        let print = |top: &TopCallers| {
            warn(&top.fleet.notes);
            let place = covered(&top.replica, &top.fleet);
            say(format_args!("The last {} minutes on {place}:", top.minutes))?;
            if top.rules.is_empty() {
                return say(nothing);
            }
            let rows = top.rules.iter().flat_map(|rule| {
                let is_listed = |name| rule.most_denied.iter().any(|other| &other.caller == name);
                let others = rule
                    .busiest
                    .iter()
                    .filter(move |caller| !is_listed(&caller.caller));
                rule.most_denied.iter().chain(others).map(|caller| {
                    let [calls, denied] =
                        [caller.calls, caller.denied].map(|count| count.to_string());
                    [
                        rule.domain.clone(),
                        rule.rule.clone(),
                        calls,
                        denied,
                        caller.caller.clone(),
                    ]
                })
            });
            table(["DOMAIN", "RULE", "CALLS", "DENIED", "CALLER"], rows)
        };
        self.to.connect()?.show(request, print).await.map(drop)
    }
}

fn covered(asked: &str, fleet: &Coverage) -> String {
    match fleet.replicas.len() {
        0 | 1 => asked.to_owned(),
        count => counted(count, "replica"),
    }
}

/// Show the shapes of the descriptors that arrived and matched no rule
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  rategate unmatched        then pass an example to `rategate explain`"
)]
pub struct Unmatched {
    #[command(flatten)]
    to: ToService,
}

impl Unmatched {
    pub async fn run(self) -> Result<()> {
        let print = |unmatched: &UnmatchedShapes| {
            warn(&unmatched.fleet.notes);
            let place = covered(&unmatched.replica, &unmatched.fleet);
            say(format_args!("Since {place} started:"))?;
            if unmatched.shapes.is_empty() {
                return say("every descriptor has matched a rule");
            }
            let rows = unmatched.shapes.iter().map(|shape| {
                [
                    shape.example.domain.clone(),
                    shape.count.to_string(),
                    in_utc(shape.last_seen),
                    shape.example.entries.join(" "),
                ]
            });
            table(["DOMAIN", "COUNT", "LAST SEEN", "EXAMPLE"], rows)
        };
        self.to
            .connect()?
            .show(Request::new(Method::GET, "unmatched", &[]), print)
            .await
            .map(drop)
    }
}

/// Show the state of a replica, its rule sources and Redis, and list all replicas; exits 1 if anything is amiss on this one
#[derive(clap::Args)]
#[command(after_help = "Example:\n  rategate status --admin-addr 127.0.0.1:6070")]
pub struct ShowStatus {
    #[command(flatten)]
    to: ToService,
}

impl ShowStatus {
    pub async fn run(self) -> Result<bool> {
        let print = |status: &Status| {
            let rules = status.rules.map_or("not loaded yet".into(), |count| {
                counted(count, "active rule")
            });
            let mut rows = vec![
                [
                    format!("rategate {}", status.version),
                    status.replica.clone(),
                ],
                ["Rules".into(), rules],
            ];
            if status.callers > 0 {
                rows.push(["Callers".into(), counted(status.callers, "caller")]);
            }
            rows.extend(status.sources.iter().map(|source| {
                let age = source.age.map(|age| format!("read {} ago", seconds(age)));
                [
                    source.name.clone(),
                    source.error.clone().or(age).unwrap_or("loading".into()),
                ]
            }));
            rows.push(match &status.redis {
                None => ["Buckets".into(), "in this replica's memory".into()],
                Some(redis) if redis.up => [redis.name.clone(), "up".into()],
                Some(redis) => [
                    redis.name.clone(),
                    format!(
                        "failing: {}",
                        redis.last_error.as_deref().unwrap_or_default()
                    ),
                ],
            });
            if let Some(redis) = &status.redis
                && let Some(keys) = redis.evicted_keys
            {
                let advice = redis.eviction_policy.as_ref().map(|policy| {
                    format!("; set maxmemory-policy to noeviction, as {policy} refills buckets")
                });
                if keys > 0 || advice.is_some() {
                    let advice = advice.unwrap_or_default();
                    rows.push([
                        "Evicted".into(),
                        format!("{keys} keys since this replica started{advice}"),
                    ]);
                }
            }
            rows.extend(
                status
                    .problems
                    .iter()
                    .map(|problem| ["Invalid".into(), problem.clone()]),
            );
            rows.extend(
                status
                    .conflicts
                    .iter()
                    .map(|conflict| ["Warning".into(), conflict.clone()]),
            );
            table(["", ""], rows)?;
            list_replicas(status)
        };
        let status = self
            .to
            .connect()?
            .show(Request::new(Method::GET, "status", &[]), print)
            .await?;
        let sources_read = status.sources.iter().all(|source| source.error.is_none());
        Ok(status.rules.is_some()
            && sources_read
            && status.problems.is_empty()
            && status.redis.is_none_or(|redis| redis.up))
    }
}

fn list_replicas(status: &Status) -> std::io::Result<()> {
    let Some(asked) = status.replicas.first() else {
        return Ok(());
    };
    let rows = status.replicas.iter().map(|replica| {
        let state = match (replica.failing, replica.revision == asked.revision) {
            (true, _) => "failing calls",
            (false, true) => "ok",
            (false, false) => "serves other rules",
        };
        let revision = replica.revision.clone().unwrap_or("not loaded".into());
        [
            replica.name.clone(),
            replica.version.clone(),
            revision,
            state.into(),
        ]
    });
    say("")?;
    table(["REPLICA", "VERSION", "RULES", "STATE"], rows)?;
    warn(&status.notes);
    Ok(())
}
