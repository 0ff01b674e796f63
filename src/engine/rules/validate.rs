//! Validates one rule, and lists every reason for which a rule can be rejected.

use std::sync::Arc;

use super::aligner::{Aligner, BadAlignment};
use super::effect::Effect;
use super::per_key::{PerError, PerKey};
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
    #[error("bad item {0:?} in `per`: {1}")]
    Per(String, PerError),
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
    #[error(transparent)]
    Alignment(#[from] BadAlignment),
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
    /// Sorted. An override's lacks what only its root's templates name; see `per_under`.
    pub per: Arc<[PerKey]>,
}

impl<'a> Draft<'a> {
    pub(super) fn new(definition: &'a Arc<Definition>) -> Result<Self, RuleError> {
        let spec = &definition.spec;
        check_fields(spec)?;
        let term = |text: &String| text.parse().map_err(|e| RuleError::Term(text.clone(), e));
        let terms: Arc<[Term]> = spec.terms.iter().map(term).collect::<Result<_, _>>()?;
        let is_own_fault = |(_, error): &(_, PerError)| *error != PerError::UnknownPlaceholder;
        let fault = per_items(spec, &terms, &[])
            .filter_map(Result::err)
            .find(is_own_fault);
        if let Some((text, error)) = fault {
            return Err(RuleError::Per(text.to_owned(), error));
        }
        let per = sorted_per(spec, &terms, &[]);
        Ok(Self {
            definition,
            terms,
            per,
        })
    }

    pub(super) fn spec(&self) -> &'a RuleSpec {
        &self.definition.spec
    }

    /// The sorted `per` that applies.
    pub(super) fn per_under(&self, root: &Self) -> Arc<[PerKey]> {
        let has_template = || root.terms.iter().any(|term| term.template().is_some());
        match self.spec().per {
            None => root.per.clone(),
            Some(_) if has_template() => sorted_per(self.spec(), &root.terms, &self.terms),
            Some(_) => self.per.clone(),
        }
    }

    /// Whether the bucket that a call falls in is enough to tell if this override matches it, as
    /// with `key=acme` where each key has a bucket.
    pub(super) fn matches_whole_buckets(&self, root: &Self) -> bool {
        let per = self.per_under(root);
        // Of a repeated key, a value that the root does not ask for leaves the bucket as it is, and
        // can yet make a negation fail.
        let hides_values = |key: &str| {
            let mut on_key = root.terms.iter().filter(|term| term.key() == key);
            on_key.any(|term| !term.negated && !term.takes_any_value())
        };
        let is_settled = |term: &Term| {
            PerKey::settles(&per, term) && !(term.negated && hides_values(term.key()))
        };
        (self.terms.iter()).all(|term| root.terms.contains(term) || is_settled(term))
    }
}

/// The items of the rule's own `per`, or by default the keys of `root_terms`. A placeholder is looked
/// for in the root first, so that it means the same in all the rules that share buckets.
pub fn per_items<'a>(
    spec: &'a RuleSpec,
    root_terms: &'a [Term],
    own_terms: &'a [Term],
) -> impl Iterator<Item = Result<PerKey, (&'a str, PerError)>> {
    let stated = spec.per.iter().flatten().map(move |text| {
        PerKey::parse(text, root_terms.iter().chain(own_terms)).map_err(|error| (&**text, error))
    });
    let is_default = |term: &&Term| spec.per.is_none() && term.is_in_default_per();
    let by_default = root_terms.iter().filter(is_default);
    stated.chain(by_default.map(|term| Ok(PerKey::of_entry(term.key()))))
}

fn sorted_per(spec: &RuleSpec, root_terms: &[Term], own_terms: &[Term]) -> Arc<[PerKey]> {
    let mut per: Vec<_> = per_items(spec, root_terms, own_terms).flatten().collect();
    per.sort_unstable_by(|a, b| a.name().cmp(b.name()));
    per.dedup();
    per.into()
}

/// Each `{name}` in the rule's `per` must be in one of its templates, or in one of its root's.
pub(super) fn check_placeholders(spec: &RuleSpec, root: &RuleSpec) -> Result<(), RuleError> {
    if !spec.per.iter().flatten().any(|text| text.contains('{')) {
        return Ok(());
    }
    let texts = root.terms.iter().chain(&spec.terms);
    let terms: Vec<Term> = texts.filter_map(|text| text.parse().ok()).collect();
    let fault = per_items(spec, &terms, &[]).find_map(Result::err);
    fault.map_or(Ok(()), |(text, error)| {
        Err(RuleError::Per(text.to_owned(), error))
    })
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
