//! A rule as people write it. YAML, SQL, the CLI and the admin API all have these fields.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use jiff::Timestamp;
use serde::Deserialize;
use serde_saphyr::Tagged;

use super::field::Section::{Identity, Limit, More};
use super::field::{Field, FieldType, FieldValue, Presence, rule_fields};
use super::keyword::keywords;
use crate::engine::bucket::{Algorithm, FailurePolicy, LeaseLength, Period};

pub const DEFAULT_DOMAIN: &str = "default";
pub(super) const MAX_NAME: usize = 128;

// The one description of the fields. `Field` explains each property. A new field also needs a
// nullable column of the same name. Do not reorder them: a rule's version hashes them in this order.
rule_fields! {
    domain: Option<String> {
        help: "The domain whose calls the rule applies to",
        value_name: "DOMAIN",
        inherited: false,
        needs_rate: false,
        form: Identity.input(20, "Domain", "default"),
    }
    name: String {
        help: "The rule's name, which is unique in its domain",
        value_name: "NAME",
        inherited: false,
        needs_rate: false,
        form: Identity.input(10, "Name", ""),
    }
    overrides: Option<String> {
        help: "The rule whose place this one takes",
        value_name: "NAME",
        inherited: false,
        needs_rate: false,
        form: Identity.input(30, "Overrides", "no other rule"),
    }
    #[serde(deserialize_with = "stated_list")]
    terms as "match": Vec<String> {
        help: "The terms that must all hold for a call; [] matches every call",
        value_name: "TERM",
        inherited: false,
        needs_rate: false,
        form: Identity.input(40, "Match, one term a line", "route=orders\nkey"),
    }
    rate: Option<u64> {
        help: "Tokens added each period; 0 is a block",
        value_name: "N",
        inherited: false,
        needs_rate: false,
        form: Limit.input(10, "Rate", "0 blocks"),
    }
    period: Option<Period> {
        help: "The time that the rate is for, such as 1s, 5m or \"1 month\"",
        value_name: "TIME",
        inherited: true,
        needs_rate: true,
        form: Limit.input(20, "Period", "default"),
    }
    burst: Option<u64> {
        help: "A token bucket's capacity",
        value_name: "N",
        inherited: false,
        needs_rate: true,
        form: Limit.input(30, "Burst", "the rate"),
    }
    cost: Option<u64> {
        help: "Tokens a call, when the caller states none",
        value_name: "N",
        inherited: true,
        needs_rate: false,
        form: More.input(40, "Cost", "default"),
    }
    algorithm: Option<Algorithm> {
        help: "How calls are counted",
        value_name: "ALGORITHM",
        inherited: true,
        needs_rate: true,
        form: More.input(20, "Algorithm", ""),
    }
    per: Option<Vec<String>> {
        help: "The keys whose values get a bucket each, such as key, lower(key) or network(address); [] is one bucket for all",
        value_name: "KEY",
        inherited: true,
        needs_rate: true,
        form: More.input(
            200,
            "A bucket for each of these keys, one a line; [] for one bucket",
            "the keys in the match",
        ),
    }
    #[serde(default)]
    mode: Mode {
        help: "Whether the rule denies calls, only counts them, or does nothing",
        value_name: "MODE",
        inherited: false,
        needs_rate: false,
        form: More.input(10, "Mode", ""),
    }
    #[serde(default)]
    unlimited: bool {
        help: "Exempt the calls that match",
        value_name: "BOOL",
        inherited: false,
        needs_rate: false,
        form: More.input(30, "Unlimited", ""),
    }
    overdraft: Option<bool> {
        help: "Charge a stated cost even when the call is denied",
        value_name: "BOOL",
        inherited: true,
        needs_rate: true,
        form: More.input(50, "Overdraft", ""),
    }
    on_failure: Option<FailurePolicy> {
        help: "What a call gets when Redis gives no answer",
        value_name: "POLICY",
        inherited: true,
        needs_rate: true,
        form: More.input(60, "If Redis fails", ""),
    }
    expires_at: Option<Timestamp> {
        help: "When the rule ends, such as 2030-01-31T18:00:00Z",
        value_name: "TIME",
        inherited: false,
        needs_rate: false,
        form: Limit.input(40, "Ends", ""),
    }
    lease: Option<LeaseLength> {
        help: "How long a replica may keep tokens that it takes ahead of calls, such as 1s; or off",
        value_name: "TIME",
        inherited: true,
        needs_rate: true,
        form: More.input(70, "Lease", "default"),
    }
    unit: Option<String> {
        help: "What the rule counts, such as tokens; a call states its cost in that unit",
        value_name: "UNIT",
        inherited: true,
        needs_rate: true,
        form: More.input(45, "Unit", "calls"),
    }
    lockout: Option<Period> {
        help: "How long a bucket stays shut after its first denial, such as 15m",
        value_name: "TIME",
        inherited: true,
        needs_rate: true,
        form: More.input(55, "Lockout", "none"),
    }
    time_zone: Option<String> {
        help: "The zone whose clocks a window follows, such as Europe/Berlin; or $KEY for an entry's value",
        value_name: "ZONE",
        inherited: true,
        needs_rate: true,
        form: More.input(22, "Time zone of a window", "UTC"),
    }
    starts_at: Option<String> {
        help: "The start of any one window, such as 2027-01-15; or $KEY for an entry's value",
        value_name: "DATE",
        inherited: true,
        needs_rate: true,
        form: More.input(24, "A window starts at", "1970-01-01"),
    }
}

/// The defaults of the inherited fields, for when the root leaves them out too.
impl Inherited<'_> {
    pub fn period(&self) -> Period {
        self.period.unwrap_or(Period::SECOND)
    }

    pub fn cost(&self) -> u64 {
        self.cost.unwrap_or(1)
    }

    pub fn algorithm(&self) -> Algorithm {
        self.algorithm.unwrap_or_default()
    }

    pub fn overdraft(&self) -> bool {
        self.overdraft.unwrap_or(false)
    }
}

impl RuleSpec {
    pub fn domain(&self) -> &str {
        self.domain.as_deref().unwrap_or(DEFAULT_DOMAIN)
    }

    /// The nearest valid name, with room left for a suffix.
    pub fn name_from(text: &str) -> String {
        let characters = text.chars().map(|c| if fits_name(c) { c } else { '_' });
        characters.take(MAX_NAME - 8).collect()
    }

    /// The domain and the name, which together identify a rule.
    pub fn key(&self) -> (&str, &str) {
        (self.domain(), &self.name)
    }

    /// The key of the rule that it overrides.
    pub fn parent_key(&self) -> Option<(&str, &str)> {
        Some((self.domain(), self.overrides.as_deref()?))
    }

    /// The rule as Postgres would return it: with its domain stated, and its end in whole
    /// microseconds. Without this, an unchanged rule could look edited.
    pub fn as_stored(mut self) -> Self {
        self.domain.get_or_insert_with(|| DEFAULT_DOMAIN.to_owned());
        let in_micros = |end: Timestamp| Timestamp::from_microsecond(end.as_microsecond()).ok();
        self.expires_at = self.expires_at.and_then(in_micros);
        self
    }

    /// A hash of the fields, by which an edit notices that someone else has changed the rule.
    pub fn version(&self) -> String {
        let json = serde_json::to_vec(self).unwrap_or_default();
        blake3::hash(&json).to_hex()[..12].to_owned()
    }

    /// Whether it is an override that changes only what a call costs. The limit then comes from
    /// its root, or from another override of that root.
    pub fn sets_only_cost(&self) -> bool {
        self.overrides.is_some() && self.cost.is_some() && self.rate.is_none() && !self.unlimited
    }

    pub fn is_active(&self, now: Timestamp) -> bool {
        self.mode != Mode::Off && !self.has_expired(now)
    }

    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.expires_at.is_some_and(|end| end <= now)
    }
}

pub(super) fn fits_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_-.:/@+".contains(character)
}

/// A `match:` left blank must not read as `[]`, which matches every call.
fn stated_list<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let blank = "`match` is blank: list its terms, or write [] to match every call";
    let terms: Vec<Untagged> = untagged(from, blank)?;
    Ok(terms.into_iter().map(|Untagged(term)| term).collect())
}

pub const QUOTE_A_NEGATION: &str =
    "YAML takes a leading `!` for a tag, so put quotes around the term, as in [\"!staff\"]";

struct Untagged(String);

impl<'de> Deserialize<'de> for Untagged {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        untagged(from, "a term of `match` is blank").map(Self)
    }
}

/// YAML drops a tag, so `! staff` would read as `staff`, its opposite. `!!str` and the like pass.
fn untagged<'de, T: Deserialize<'de>, D: serde::Deserializer<'de>>(
    from: D,
    if_blank: &str,
) -> Result<T, D::Error> {
    match Tagged::<Option<T>>::deserialize(from)? {
        Tagged(_, Some(tag)) if tag.starts_with('!') => {
            Err(serde::de::Error::custom(QUOTE_A_NEGATION))
        }
        Tagged(value, _) => value.ok_or_else(|| serde::de::Error::custom(if_blank)),
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Enforce,
    /// Counts and reports, but changes no answer.
    Shadow,
    Off,
}

impl FieldType for Mode {
    const PRESENCE: Presence = Presence::Defaulted;

    fn is_left_out(&self) -> bool {
        *self == Self::default()
    }
}

keywords!(Mode { Enforce => "enforce", Shadow => "shadow", Off => "off" });
keywords!(FailurePolicy { Local => "local", Allow => "allow", Deny => "deny", Error => "error" });
keywords!(Algorithm {
    TokenBucket => "token_bucket",
    FixedWindow => "fixed_window",
    SlidingWindow => "sliding_window",
    Concurrency => "concurrency",
});

/// A rule, and where it was written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Definition {
    pub spec: RuleSpec,
    pub origin: Origin,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    Postgres,
    File {
        path: Arc<Path>,
        line: u64,
    },
    /// A server that sends rules, by the name of its protocol.
    Server(&'static str),
}

impl Origin {
    /// Another place in the same source.
    pub fn at_line(&self, line: u64) -> Self {
        match self {
            Self::File { path, .. } => Self::File {
                path: path.clone(),
                line,
            },
            other => other.clone(),
        }
    }

    /// Whether both are the same file or table, whatever the line.
    pub fn same_source(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::File { path, .. }, Self::File { path: other, .. }) => path == other,
            _ => self == other,
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Postgres => f.write_str("Postgres"),
            Self::Server(protocol) => f.write_str(protocol),
            Self::File { path, line } => write!(f, "{}:{line}", path.display()),
        }
    }
}
