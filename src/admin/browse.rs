//! Reading rules, from every source.

use std::sync::Arc;

use foldhash::HashMap;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::counts::RuleCounts;
use super::error::{Error, Result};
use super::lint::warning_for;
use super::operations::Operations;
use super::words::in_words;
use crate::engine::rules::{
    DEFAULT_DOMAIN, Definition, Entry, MAX_CHAIN, Mode, Origin, Rejection, Rule, RuleId, RuleSet,
    RuleSpec,
};
use crate::limiter::Unavailable;
use crate::source::postgres::Editor;
use crate::stats::Search;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct RuleFilter {
    domain: Option<String>,
    /// Text in the domain, the name or a term, in any letter case.
    search: Option<String>,
    offset: Option<usize>,
    /// 50 by default.
    limit: Option<usize>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct RuleName {
    /// `default` by default.
    pub domain: Option<String>,
    pub name: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct RulePage {
    /// How many rules pass the filter.
    pub total: usize,
    /// By domain and name.
    pub rules: Vec<RuleView>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct RuleView {
    pub rule: RuleSpec,
    /// Send it with an edit, which then fails if someone else got there first.
    pub version: String,
    /// `Postgres`, `xDS`, or a file and line.
    pub source: String,
    /// Only rules in Postgres are.
    pub editable: bool,
    /// `enforce`, `shadow`, `off`, `expired` or `invalid`. An override is `off` if its root is.
    pub state: String,
    /// Why it is invalid.
    pub error: Option<String>,
    pub words: String,
    /// On the replicas that `traffic` covers, in the last minutes.
    pub traffic: Option<RuleCounts>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Rules {
    pub rules: Vec<RuleSpec>,
}

/// What would come of saving a rule.
#[derive(Default, Serialize, ToSchema)]
pub struct Preview {
    error: Option<String>,
    warning: Option<String>,
    words: Option<String>,
}

impl RuleName {
    pub(super) fn key(&self) -> (&str, &str) {
        (self.domain.as_deref().unwrap_or(DEFAULT_DOMAIN), &self.name)
    }
}

impl Operations {
    /// The running service's rules or, without a service, those compiled from Postgres.
    pub(super) async fn snapshot(&self) -> Result<Arc<RuleSet>> {
        if let Some(replica) = &self.replica {
            return Ok(replica
                .shared
                .catalog
                .live()
                .clone()
                .ok_or(Unavailable::NoRules)?);
        }
        let stored = Editor::for_reading(self.database()?).await?.rules().await?;
        Ok(RuleSet::new(&stored, None, Timestamp::now()).into())
    }

    pub(super) async fn list(&self, filter: RuleFilter) -> Result<RulePage> {
        let rules = self.snapshot().await?;
        let written = WrittenRules::new(&rules);
        let search = filter.search.unwrap_or_default().trim().to_lowercase();
        let passes = |item: &Item| {
            filter
                .domain
                .as_ref()
                .is_none_or(|domain| domain == item.key().0)
                && item.mentions(&search)
        };
        let mut items: Vec<_> = written.items().filter(passes).collect();
        let (total, offset) = (items.len(), filter.offset.unwrap_or(0));
        let end = offset.saturating_add(filter.limit.unwrap_or(50));
        if end < total {
            items.select_nth_unstable_by_key(end, Item::key);
            items.truncate(end);
        }
        items.sort_unstable_by_key(Item::key);
        let views = items.iter().skip(offset).map(|item| written.view(item));
        let views = views.collect();
        Ok(RulePage {
            total,
            rules: self.with_traffic(views).await,
        })
    }

    pub(super) async fn get(&self, name: &RuleName) -> Result<RuleView> {
        let rules = self.snapshot().await?;
        let written = WrittenRules::new(&rules);
        let view = written
            .items()
            .find(|item| item.key() == name.key())
            .map(|item| written.view(&item));
        self.with_traffic(Vec::from_iter(view))
            .await
            .pop()
            .ok_or_else(|| no_such_rule(name.key()))
    }

    /// The rules in Postgres, which are those that `apply` manages.
    pub(super) async fn export(&self) -> Result<Rules> {
        let mut stored = Editor::for_reading(self.database()?).await?.rules().await?;
        stored.sort_unstable_by(|a, b| a.spec.key().cmp(&b.spec.key()));
        let rules = stored
            .into_iter()
            .map(|definition| Arc::unwrap_or_clone(definition).spec);
        Ok(Rules {
            rules: rules.collect(),
        })
    }

    /// Quick enough for each keystroke: it compiles only the rule and those that it overrides.
    pub(super) async fn preview(&self, spec: Result<RuleSpec>) -> Result<Preview> {
        let failed = |error: String| {
            Ok(Preview {
                error: Some(error),
                ..Preview::default()
            })
        };
        let spec = match spec {
            Ok(spec) => spec,
            Err(error) => return failed(error.to_string()),
        };
        let rules = self.snapshot().await?;
        let written = WrittenRules::new(&rules);
        let mut chain: Vec<_> = written
            .above(&spec)
            .take_while(|d| d.spec.key() != spec.key())
            .cloned()
            .collect();
        let words = in_words(&spec, chain.last().map_or(&spec, |root| &root.spec), None);
        let (name, origin) = (spec.name.clone(), Origin::Postgres);
        chain.push(Definition { spec, origin }.into());

        let alone = RuleSet::new(&chain, None, Timestamp::now());
        if let Some(rejection) = alone.rejected().last() {
            return failed(rejection.error.to_string());
        }
        let rule = alone.active().iter().find(|rule| rule.id.name == name);
        Ok(Preview {
            error: None,
            warning: rule.and_then(|rule| warning_for(&rules, rule)),
            words: Some(words),
        })
    }

    async fn with_traffic(&self, mut views: Vec<RuleView>) -> Vec<RuleView> {
        if let Some(replica) = &self.replica {
            let (recent, _) = replica.fleet.recent(&Search::default()).await;
            for view in &mut views {
                let id = RuleId::new(view.rule.domain(), &view.rule.name);
                view.traffic = Some(recent.traffic_of(&id).into());
            }
        }
        views
    }
}

pub(super) fn no_such_rule((domain, name): (&str, &str)) -> Error {
    Error::NotFound(format!("the domain {domain:?} has no rule {name:?}"))
}

/// A snapshot's rules as they were written, valid or not.
pub(super) struct WrittenRules<'a> {
    rules: &'a RuleSet,
    accepted: HashMap<(&'a str, &'a str), &'a Arc<Definition>>,
}

enum Item<'a> {
    Valid(&'a Definition),
    Invalid(&'a Rejection),
}

impl<'a> WrittenRules<'a> {
    pub fn new(rules: &'a RuleSet) -> Self {
        let accepted = rules
            .accepted()
            .iter()
            .map(|definition| (definition.spec.key(), definition));
        Self {
            rules,
            accepted: accepted.collect(),
        }
    }

    fn items(&self) -> impl Iterator<Item = Item<'a>> {
        let rejected = self.rules.rejected();
        let invalid: HashMap<_, _> = rejected
            .iter()
            .map(|r| (r.definition.spec.key(), &r.definition))
            .collect();
        // List an invalid rule as it is written now, and not also as its last good version.
        let is_last_good = move |d: &Definition| {
            let invalid = invalid.get(&d.spec.key());
            invalid.is_some_and(|other| other.origin.same_source(&d.origin))
        };
        let valid = self
            .rules
            .accepted()
            .iter()
            .filter(move |d| !is_last_good(d));
        let positional = self.rules.matchers().rules().filter_map(Rule::definition);
        (rejected.iter().map(Item::Invalid)).chain(valid.chain(positional).map(|d| Item::Valid(d)))
    }

    /// The rules that `spec` overrides, up to the root.
    fn above(&self, spec: &RuleSpec) -> impl Iterator<Item = &'a Arc<Definition>> {
        let parent = |spec: &RuleSpec| {
            let accepted: &HashMap<(&str, &str), _> = &self.accepted;
            accepted
                .get(&(spec.domain(), spec.overrides.as_deref()?))
                .copied()
        };
        std::iter::successors(parent(spec), move |child| parent(&child.spec)).take(MAX_CHAIN)
    }

    /// The rule of this domain and name, if it is in Postgres.
    pub fn editable(&self, key: (&str, &str)) -> Option<&'a RuleSpec> {
        let accepted: &HashMap<(&str, &str), _> = &self.accepted;
        accepted
            .get(&key)
            .copied()
            .filter(|d| d.origin == Origin::Postgres)
            .map(|d| &d.spec)
    }

    fn root_of<'s>(&'s self, spec: &'s RuleSpec) -> &'s RuleSpec {
        self.above(spec).last().map_or(spec, |root| &root.spec)
    }

    pub fn words(&self, spec: &RuleSpec) -> String {
        in_words(spec, self.root_of(spec), None)
    }

    /// The same for the caller who sent `entries`, to whom it names no other caller.
    pub fn words_for(&self, spec: &RuleSpec, entries: &[Entry]) -> String {
        in_words(spec, self.root_of(spec), Some(entries))
    }

    fn view(&self, item: &Item) -> RuleView {
        let (rule, origin, error) = match item {
            Item::Valid(d) => (d.spec.clone(), &d.origin, None),
            Item::Invalid(r) => (
                r.definition.spec.clone(),
                &r.definition.origin,
                Some(r.error.to_string()),
            ),
        };
        let state = match rule.mode {
            _ if error.is_some() => "invalid",
            Mode::Enforce | Mode::Shadow if !rule.is_active(Timestamp::now()) => "expired",
            _ if self
                .above(&rule)
                .last()
                .is_some_and(|root| !root.spec.is_active(Timestamp::now())) =>
            {
                "off"
            }
            mode => mode.as_str(),
        };
        RuleView {
            version: rule.version(),
            source: origin.to_string(),
            editable: *origin == Origin::Postgres,
            state: state.to_owned(),
            words: self.words(&rule),
            traffic: None,
            error,
            rule: rule.as_stored(),
        }
    }
}

impl<'a> Item<'a> {
    fn key(&self) -> (&'a str, &'a str) {
        match self {
            Self::Valid(definition) => definition.spec.key(),
            Self::Invalid(rejection) => rejection.definition.spec.key(),
        }
    }

    /// `text` is in lower case.
    fn mentions(&self, text: &str) -> bool {
        let terms = match self {
            Self::Valid(definition) => &definition.spec.terms[..],
            Self::Invalid(rejection) => &rejection.definition.spec.terms,
        };
        let (domain, name) = self.key();
        let mut fields = [name, domain]
            .into_iter()
            .chain(terms.iter().map(String::as_str));
        text.is_empty() || fields.any(|field| field.to_lowercase().contains(text))
    }
}
