//! One caller: why it is limited.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::browse::WrittenRules;
use super::edit::Put;
use super::error::{Error, Result};
use super::lookups::{Lookup, callers_own_values, lookups};
use super::misses::{Miss, misses};
use super::operations::Operations;
use super::words::{balance_in_words, in_utc};
use crate::engine::bucket::{Micros, Role, Wait};
use crate::engine::callers::Callers;
use crate::engine::rules::{DEFAULT_DOMAIN, Effect, Entry, Mode, PerValue, RuleSet, RuleSpec};
use crate::engine::{Call, Descriptor, Verdict};
use crate::limiter::Limiter;
use crate::stats::printable;

/// A route/key call or, without `route`, one descriptor of Envoy's.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Question {
    pub domain: Option<String>,
    pub route: Option<String>,
    pub key: Option<String>,
    /// `KEY=VALUE`, in order: the descriptor's entries, or the call's attributes.
    pub entries: Vec<String>,
    /// By default each rule's own.
    pub cost: Option<u64>,
    /// For the rules that have a `unit`, by unit.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub costs: BTreeMap<String, u64>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Explanation {
    /// Whether the call would pass now.
    pub allowed: bool,
    /// Redis gave no answer, so the balances are this replica's own, or unknown.
    pub degraded: bool,
    /// The entries that were looked up among the callers, and what that added.
    #[serde(default)]
    pub lookups: Vec<Lookup>,
    pub applying: Vec<Applying>,
    /// The nearest rules that do not apply.
    pub misses: Vec<Miss>,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct Applying {
    pub rule: String,
    pub words: String,
    /// `allows`, `denies`, `would deny` (a shadow rule), `blocks`, `exempts` or `sets the cost`.
    pub verdict: String,
    /// The tokens in the bucket now, and the most that it holds.
    pub remaining: Option<u64>,
    pub limit: Option<u64>,
    /// The same in words, for a rule that counts slots or a unit, or that has locked the caller out.
    pub balance: Option<String>,
    /// The end of the bucket's lockout.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub locked_until: Option<Timestamp>,
    /// Seconds until the call would pass, if waiting helps.
    pub retry_after: Option<f64>,
    /// Seconds until the bucket is full.
    pub reset_after: Option<f64>,
    /// A rule that would give this caller twice the limit, to edit and save.
    #[serde(rename = "override")]
    pub raise: Option<Put>,
}

impl Question {
    fn call(&self, limiter: &Limiter) -> Result<Call> {
        let mut call = self.as_sent()?;
        limiter.look_up(&mut call);
        Ok(call)
    }

    /// The same call at no cost, which tells the balances.
    pub(super) fn look(&self, limiter: &Limiter) -> Result<Call> {
        self.call(limiter).map(|call| call.at_no_cost())
    }

    pub fn as_sent(&self) -> Result<Call> {
        let entry = |text: &String| {
            let (key, value) = text
                .split_once('=')
                .ok_or_else(|| Error::Invalid(format!("write the entry {text:?} as KEY=VALUE")))?;
            Ok(Entry::new(key, value))
        };
        let descriptor = Descriptor {
            entries: self.entries.iter().map(entry).collect::<Result<_>>()?,
            cost: self.cost,
            costs: self.costs.clone().into_iter().collect(),
            ..Descriptor::default()
        };
        let domain = self.domain.clone().unwrap_or(DEFAULT_DOMAIN.to_owned());
        match (self.route.clone(), self.key.clone()) {
            (None, None) if self.entries.is_empty() => {
                Err(Error::Invalid("give a route and a key, or entries".into()))
            }
            (None, None) => Ok(Call::new(domain, vec![descriptor])?),
            (route, key) => Ok(Call::route_and_key(
                domain,
                route.unwrap_or_default(),
                key.unwrap_or_default(),
                descriptor,
            )?),
        }
    }
}

impl Operations {
    pub(super) async fn explain(&self, question: Question) -> Result<Explanation> {
        let (limiter, rules) = (&self.replica()?.limiter, self.snapshot().await?);
        question
            .explain(limiter, &rules, &self.live_callers()?)
            .await
    }
}

impl Question {
    pub async fn explain(
        &self,
        limiter: &Limiter,
        rules: &RuleSet,
        callers: &Callers,
    ) -> Result<Explanation> {
        let mut call = self.as_sent()?;
        callers.look_up(&mut call, Timestamp::now);
        let look = call.at_no_cost();
        let decision = limiter.dry_run(rules, &call).await?;
        let balances = limiter.dry_run(rules, &look).await?;

        let written = WrittenRules::new(rules);
        let verdicts = decision.verdicts.iter().zip(&balances.verdicts);
        let limits =
            verdicts.map(|(verdict, look)| applying(verdict, look, &call, callers, &written));
        let found = rules.applying(call.domain(), &call.descriptors()[0].entries);
        let cost_rules = found
            .iter()
            .filter_map(|found| found.cost_rule?.definition());
        let mut costs: Vec<_> = cost_rules
            .filter(|rule| rule.spec.mode == Mode::Enforce)
            .collect();
        costs.dedup();
        let costs = costs.into_iter().map(|rule| Applying {
            rule: rule.spec.name.clone(),
            words: written.words_for(&rule.spec, &call.descriptors()[0].entries),
            verdict: "sets the cost".to_owned(),
            ..Applying::default()
        });
        Ok(Explanation {
            allowed: decision.allowed,
            degraded: decision.degraded,
            lookups: lookups(&call, callers),
            applying: limits.chain(costs).collect(),
            misses: misses(
                rules,
                call.domain(),
                &call.descriptors()[0],
                Timestamp::now(),
            ),
        })
    }
}

/// `look` is the same rule's verdict on a call that costs nothing.
fn applying(
    verdict: &Verdict,
    look: &Verdict,
    call: &Call,
    callers: &Callers,
    written: &WrittenRules,
) -> Applying {
    let rule = verdict.rule;
    let seconds = |time: Micros| time as f64 / 1e6;
    let mut words = match (rule.definition(), verdict.effect) {
        (Some(definition), _) => {
            written.words_for(&definition.spec, &call.descriptors()[0].entries)
        }
        (None, Effect::Limit(limit)) => written.words(&RuleSpec {
            terms: vec!["route".into(), "key".into()],
            rate: Some(limit.rate()),
            period: Some(limit.period()),
            burst: Some(limit.capacity()),
            ..RuleSpec::default()
        }),
        _ => "A setting of the service decides.".to_owned(),
    };
    if verdict.is_unaligned {
        words += " The entry for its time_zone or starts_at is missing or unreadable, so the default is used.";
    }
    let locked_until = look
        .outcome()
        .map(|outcome| outcome.locked_until)
        .filter(|&end| end > 0);
    let locked_until = locked_until.and_then(|end| Timestamp::from_microsecond(end as i64).ok());
    Applying {
        balance: match (locked_until, look.effect, look.outcome()) {
            (Some(end), ..) => Some(format!("locked out until {}", in_utc(end))),
            (_, Effect::Limit(limit), Some(outcome)) => {
                balance_in_words(&limit, rule.unit.as_deref(), outcome)
            }
            _ => None,
        },
        locked_until,
        rule: printable(&rule.id.name, usize::MAX),
        words,
        raise: raise(verdict, call, callers, written),
        verdict: match verdict.effect {
            Effect::Unlimited => "exempts",
            _ if verdict.passes() => "allows",
            _ if verdict.role == Role::Shadow => "would deny",
            Effect::Block(_) => "blocks",
            Effect::Limit(_) => "denies",
        }
        .to_owned(),
        remaining: look.outcome().map(|outcome| outcome.remaining),
        limit: match verdict.effect {
            Effect::Limit(limit) => Some(limit.capacity()),
            Effect::Block(_) | Effect::Unlimited => None,
        },
        retry_after: match verdict.wait() {
            Wait::For(wait) => Some(seconds(wait)),
            Wait::None | Wait::Forever => None,
        },
        reset_after: look.outcome().map(|outcome| seconds(outcome.reset_after)),
    }
}

/// An edit that doubles this caller's limit. It changes the caller's own override if there is one,
/// even an expired one, and otherwise adds an override.
fn raise(verdict: &Verdict, call: &Call, callers: &Callers, written: &WrittenRules) -> Option<Put> {
    let (Effect::Limit(limit), Role::Enforce) = (verdict.effect, verdict.role) else {
        return None;
    };
    verdict.rule.family()?;
    let (old, own) = (
        &verdict.rule.definition()?.spec,
        callers_own_values(verdict, call, callers),
    );
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let term = |per: &PerValue| Some(per.term(&call.descriptors()[0].entries)?.to_string());
    let mut terms: Vec<_> =
        (!own.is_empty()).then(|| own.iter().map(term).collect::<Option<_>>())??;

    let mut rule = RuleSpec {
        rate: Some(2 * limit.rate()),
        burst: old.burst.map(|burst| 2 * burst),
        ..old.clone()
    };
    if old.overrides.is_some() {
        terms.retain(|term| !old.terms.contains(term));
        if let (true, Some(version)) = (
            terms.is_empty(),
            written.editable(old.key()).map(RuleSpec::version),
        ) {
            return Some(Put {
                rule,
                version: Some(version),
            });
        }
        // An override takes the terms of its chain's root, but not those of the rules in between.
        terms.extend_from_slice(&old.terms);
    }
    let values: Vec<_> = own.iter().map(|per| text(&per.value)).collect();
    rule.name = RuleSpec::name_from(&format!("{}-{}", old.name, values.join("-")));
    (rule.overrides, rule.terms) = (Some(old.name.clone()), terms);
    let earlier = written
        .editable(rule.key())
        .filter(|earlier| earlier.terms == rule.terms);
    Some(Put {
        version: earlier.map(RuleSpec::version),
        rule,
    })
}
