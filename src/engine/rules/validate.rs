//! Validates one rule, and lists every reason for which a rule can be rejected.

use std::sync::Arc;

use super::aligner::Aligner;
use super::effect::Effect;
use super::spec::{Definition, MAX_NAME, Origin, RuleSpec, fits_name};
use super::term::{Term, TermError};
use crate::engine::bucket::{Algorithm, LimitError, MAX_TOKENS, Micros};

const MAX_DOMAIN: usize = 512;
const LONGEST_LOCKOUT: Micros = 30 * 86_400_000_000;
const MAX_TERMS: usize = 64;
pub const MAX_CHAIN: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RuleError {
    /// Envoy puts the name in a header without escaping it.
    #[error("`name` must be 1 to {MAX_NAME} letters, digits or any of _ - . : / @ +")]
    Name,
    #[error("`domain` must be 1 to {MAX_DOMAIN} bytes, with no control characters")]
    Domain,
    #[error("`match` and `per` may each have {MAX_TERMS} items at most")]
    TooManyTerms,
    #[error("bad term {0:?} in `match`: {1}")]
    Term(String, TermError),
    #[error("`per` takes entry keys, not {0:?}")]
    Per(String),
    #[error("`rate` is required, unless the rule is `unlimited` or an override with only a `cost`")]
    NoRate,
    #[error("without a `rate` an override sets only the `cost`, so it cannot have `{0}`")]
    NotOnlyCost(&'static str),
    #[error("an `unlimited` rule cannot have `rate` or `burst`")]
    UnlimitedWithRate,
    #[error("`{0}` may be 10^12 at most")]
    TooLarge(&'static str),
    #[error("`unit` must be 1 to {MAX_NAME} letters, digits or any of _ - . : / @ +")]
    Unit,
    #[error("a rule with a `unit` cannot have a `cost`: each call states its cost in that unit")]
    CostWithUnit,
    #[error("`lockout` may be 30 days at most")]
    LongLockout,
    #[error("a concurrency rule gives each call one slot, so it cannot have `{0}`")]
    NotForConcurrency(&'static str),
    #[error("`{0}` cannot be {1:?}: {2}")]
    Alignment(&'static str, String, String),
    #[error(
        "`{0}` says when a window starts, so it needs `algorithm: fixed_window` or `sliding_window`"
    )]
    OnlyForWindows(&'static str),
    #[error(transparent)]
    Limit(#[from] LimitError),
    #[error("it overrides {0:?}, but its domain has no valid rule of that name")]
    NoSuchRule(String),
    #[error("its chain of overrides runs in a circle, or is more than {MAX_CHAIN} long")]
    Circle,
    #[error("it would make its override {0:?} invalid: {1}")]
    BreaksOverride(String, Box<RuleError>),
    #[error("its name is already used at {0}")]
    NameTaken(Origin),
}

#[derive(Debug, thiserror::Error)]
#[error("{}: rule {:?}: {error}", definition.origin, definition.spec.name)]
pub struct Rejection {
    pub definition: Arc<Definition>,
    pub error: RuleError,
}

/// A rule that is valid on its own.
pub(super) struct Draft<'a> {
    pub definition: &'a Arc<Definition>,
    pub terms: Arc<[Term]>,
    pub per: Arc<[String]>,
}

impl<'a> Draft<'a> {
    pub(super) fn new(definition: &'a Arc<Definition>) -> Result<Self, RuleError> {
        let spec = &definition.spec;
        check_fields(spec)?;
        let term = |text: &String| text.parse().map_err(|e| RuleError::Term(text.clone(), e));
        let terms: Arc<[Term]> = spec.terms.iter().map(term).collect::<Result<_, _>>()?;
        let mut per = spec.under(spec).per(&terms);
        if let Some(key) = per.iter().find(|k| k.is_empty() || k.contains(['=', '~'])) {
            return Err(RuleError::Per(key.clone()));
        }
        per.sort_unstable();
        per.dedup();
        Ok(Self {
            definition,
            terms,
            per: per.into(),
        })
    }

    pub(super) fn spec(&self) -> &'a RuleSpec {
        &self.definition.spec
    }

    /// The sorted `per` keys that apply: the root's list if the rule inherits or repeats it.
    pub(super) fn per_under<'s>(&'s self, root: &'s Self) -> &'s Arc<[String]> {
        match *self.spec().under(root.spec()).per == root.spec().per {
            true => &root.per,
            false => &self.per,
        }
    }

    /// Whether the bucket that a call falls in is enough to tell if this override matches it, as
    /// with `key=acme` where each key has a bucket.
    pub(super) fn matches_whole_buckets(&self, root: &Self) -> bool {
        let per = self.per_under(root);
        let is_settled =
            |term: &Term| per.iter().any(|key| key == term.key()) || root.terms.contains(term);
        self.terms.iter().all(is_settled)
    }
}

fn check_fields(spec: &RuleSpec) -> Result<(), RuleError> {
    let is_name =
        |text: &String| (1..=MAX_NAME).contains(&text.len()) && text.chars().all(fits_name);
    if !is_name(&spec.name) {
        return Err(RuleError::Name);
    }
    if !spec.unit.iter().all(is_name) {
        return Err(RuleError::Unit);
    }
    if spec.unit.is_some() && spec.cost.is_some() {
        return Err(RuleError::CostWithUnit);
    }
    if spec
        .lockout
        .is_some_and(|time| time.micros() > LONGEST_LOCKOUT)
    {
        return Err(RuleError::LongLockout);
    }
    if !(1..=MAX_DOMAIN).contains(&spec.domain().len()) || spec.domain().contains(char::is_control)
    {
        return Err(RuleError::Domain);
    }
    if spec.terms.len().max(spec.per.as_ref().map_or(0, Vec::len)) > MAX_TERMS {
        return Err(RuleError::TooManyTerms);
    }
    for (field, tokens) in [
        ("rate", spec.rate),
        ("burst", spec.burst),
        ("cost", spec.cost),
    ] {
        if tokens > Some(MAX_TOKENS) {
            return Err(RuleError::TooLarge(field));
        }
    }
    if spec.sets_only_cost() {
        let stated = spec.stated_fields().find(|field| field.needs_rate);
        return stated.map_or(Ok(()), |field| Err(RuleError::NotOnlyCost(field.name)));
    }
    match (spec.unlimited, spec.rate, spec.burst) {
        (false, None, _) => Err(RuleError::NoRate),
        (true, Some(_), _) | (true, _, Some(_)) => Err(RuleError::UnlimitedWithRate),
        _ => Ok(()),
    }
}

pub(super) fn effect(spec: &RuleSpec, root: &RuleSpec) -> Result<Effect, RuleError> {
    let fields = spec.under(root);
    let aligner = Aligner::new(&fields)?;
    let Some(rate) = spec.rate else {
        return Ok(Effect::Unlimited);
    };
    let stated = |names: &[&str]| {
        spec.stated_fields()
            .map(|field| field.name)
            .find(|name| names.contains(name))
    };
    if fields.algorithm() == Algorithm::Concurrency
        && let Some(name) = stated(&["cost", "overdraft", "unit", "lockout"])
    {
        return Err(RuleError::NotForConcurrency(name));
    }
    let effect = Effect::new(fields.algorithm(), rate, fields.period(), *fields.burst)?;
    let Effect::Limit(mut limit) = effect else {
        return Ok(effect);
    };
    if limit.algorithm().is_window() {
        limit = limit.aligned(aligner.alignment(&[]).0);
    } else if let Some(name) = stated(&["time_zone", "starts_at"]) {
        return Err(RuleError::OnlyForWindows(name));
    }
    Ok(Effect::Limit(limit.with_overdraft(fields.overdraft())))
}
