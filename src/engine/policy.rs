//! The settings that bear on decisions.

use crate::engine::bucket::{Algorithm, LeaseLength, Period};
use crate::engine::rules::{Effect, FailurePolicy, Rule};

/// What `--default-limit` is unless it is set.
pub const DEFAULT_LIMIT: &str = "100/1s,burst=1000";

pub struct Policy {
    pub(super) on_failure: FailurePolicy,
    /// For the rules that state none.
    pub lease: LeaseLength,
    /// For a backend's call that no enforcing rule matches.
    pub(super) default_limit: Option<Rule>,
    pub(super) empty_key: Rule,
    /// The rule that is reported for a limit that a descriptor brings with it. That limit is used
    /// in place of the rule's `effect`.
    pub(super) callers_limit: Rule,
    /// Whether that limit counts in a domain that has no rules.
    pub limits_unknown_domains: bool,
}

impl Policy {
    pub fn new(
        on_failure: FailurePolicy,
        default_limit: Option<Effect>,
        allow_empty_key: bool,
    ) -> Self {
        let empty_key = match allow_empty_key {
            true => Effect::Unlimited,
            false => Effect::Block(Period::SECOND),
        };
        Self {
            on_failure,
            lease: LeaseLength::OFF,
            default_limit: default_limit.map(|effect| Rule::built_in("default", effect)),
            empty_key: Rule::built_in("empty-key", empty_key),
            callers_limit: Rule::built_in("caller", Effect::Unlimited),
            limits_unknown_domains: true,
        }
    }
}

/// Reads `RATE/PERIOD` or `RATE/PERIOD,burst=BURST` as a token bucket.
pub fn parse_limit(text: &str) -> Result<Effect, Box<dyn std::error::Error + Send + Sync>> {
    const FORM: &str = "write RATE/PERIOD, such as 100/1s or 100/1s,burst=1000";
    let number = |text: &str| text.trim().parse::<u64>().map_err(|_| FORM);
    let (limit, burst) = match text.split_once(',') {
        None => (text, None),
        Some((limit, option)) => match option.split_once('=') {
            Some((name, burst)) if name.trim() == "burst" => (limit, Some(number(burst)?)),
            _ => return Err(FORM.into()),
        },
    };
    let (rate, period) = limit.split_once('/').ok_or(FORM)?;
    Ok(Effect::new(
        Algorithm::TokenBucket,
        number(rate)?,
        period.parse()?,
        burst,
    )?)
}
