//! Links each override to the root of its chain, and decides whose buckets it uses.

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use jiff::Timestamp;

use super::aligner::Aligner;
use super::effect::Effect;
use super::naming::BucketNamer;
use super::per_key::PerKey;
use super::rule::{Kind, Rank, Rule, RuleId, Written};
use super::spec::{Definition, Mode, RuleSpec};
use super::term::Term;
use super::validate::{Draft, MAX_CHAIN, RuleError, check_placeholders, effect};
use crate::engine::bucket::{Algorithm, Limit, Role};

pub(super) type Name<'a> = (&'a str, &'a str);

pub(super) fn name_of(definition: &Definition) -> Name<'_> {
    definition.spec.key()
}

/// The rules that are valid on their own, while they are being linked.
#[derive(Default)]
pub(super) struct Drafts<'a> {
    pub all: Vec<Draft<'a>>,
    /// Each rule's index in `all`, which the methods below call its place.
    pub places: HashMap<Name<'a>, usize>,
    /// The distinct `per` lists. Most rules have one of a few, and sharing them keeps them in the
    /// CPU's cache during decisions.
    per_lists: HashSet<Arc<[PerKey]>>,
}

/// Sorts a family together, with the winner first.
type Order = (u32, Reverse<Rank>);

impl<'a> Drafts<'a> {
    pub(super) fn extend(&mut self, draft: Option<Draft<'a>>) {
        if let Some(mut draft) = draft {
            match self.per_lists.get(&draft.per) {
                Some(same) => draft.per = same.clone(),
                None => drop(self.per_lists.insert(draft.per.clone())),
            }
            self.places
                .insert(name_of(draft.definition), self.all.len());
            self.all.push(draft);
        }
    }

    /// Whether a rule is valid below the rules that are above it now.
    pub(super) fn check(&self, spec: &RuleSpec) -> Result<(), RuleError> {
        let root = match self.parent_of(spec) {
            Some(parent) => self.all[self.root_of(parent?)?.0].spec(),
            None => spec,
        };
        effect(spec, root).and_then(|_| check_placeholders(spec, root))
    }

    /// The place of the rule at the root of the chain, and how many overrides lead there.
    fn root_of(&self, mut at: usize) -> Result<(usize, usize), RuleError> {
        for depth in 0..=MAX_CHAIN {
            match self.parent_of(self.all[at].spec()) {
                Some(parent) => at = parent?,
                None => return Ok((at, depth)),
            }
        }
        Err(RuleError::Circle)
    }

    /// How many rules lie above this one, whether or not its chain ends in a root.
    pub(super) fn depth(&self, at: usize) -> usize {
        self.chain(at).count()
    }

    /// The rule's place, and then those of the rules above it.
    fn chain(&self, at: usize) -> impl Iterator<Item = usize> {
        let parent = |&at: &usize| self.parent_of(self.all[at].spec())?.ok();
        std::iter::successors(Some(at), parent).take(MAX_CHAIN + 2)
    }

    fn parent_of(&self, spec: &RuleSpec) -> Option<Result<usize, RuleError>> {
        let parent = spec.parent_key()?;
        let place = self.places.get(&parent).copied();
        Some(place.ok_or_else(|| RuleError::NoSuchRule(parent.1.to_owned())))
    }

    /// The place of the rule after which the buckets of the rule at `at` are named.
    ///
    /// Windows share their root's count, and each call is held to its own rule's rate. A token
    /// bucket refills at the rate of whichever rule decides a call, so two rules must never
    /// alternate on one bucket. An override therefore keeps its parent's token buckets only if it
    /// matches every call to them: with a bucket for each key, `key=acme` does, `plan=pro` does not.
    fn bucket_owner(&self, at: usize, root_at: usize, limit: &Limit) -> usize {
        let root = &self.all[root_at];
        let has_own_buckets = |&at: &usize| {
            let draft = &self.all[at];
            let effect = effect(draft.spec(), root.spec());
            matches!(effect, Ok(Effect::Limit(limit)) if limit.algorithm() == Algorithm::TokenBucket)
                && !draft.matches_whole_buckets(root)
        };
        match limit.algorithm() {
            Algorithm::TokenBucket => self.chain(at).find(has_own_buckets).unwrap_or(root_at),
            Algorithm::FixedWindow | Algorithm::SlidingWindow | Algorithm::Concurrency => root_at,
        }
    }

    /// Names the buckets that the rule would use if it and the rule that owns them were both enforced.
    fn namer_if_enforced(&self, at: usize, root_at: usize) -> Option<BucketNamer> {
        let Ok(Effect::Limit(limit)) = effect(self.all[at].spec(), self.all[root_at].spec()) else {
            return None;
        };
        let owner = self.all[self.bucket_owner(at, root_at, &limit)].spec();
        Some(self.namer(at, root_at, &limit, &owner.name))
    }

    fn namer(&self, at: usize, root_at: usize, limit: &Limit, owner: &str) -> BucketNamer {
        let (draft, root) = (&self.all[at], &self.all[root_at]);
        // Counts in different units must not meet. No rule's name has a space.
        let unit = draft.spec().under(root.spec()).unit.as_ref();
        let in_unit = unit.map(|unit| format!("{owner} in {unit}"));
        let owner = in_unit.as_deref().unwrap_or(owner);
        BucketNamer::new(root.spec().domain(), owner, limit, &draft.per_under(root))
    }

    /// How the rule's buckets are named, and the value of `Written::inherits_usage`.
    fn buckets(&self, at: usize, root_at: usize, effect: &Effect) -> (Option<BucketNamer>, bool) {
        let spec = self.all[at].spec();
        let shadow = spec.mode == Mode::Shadow;
        let Effect::Limit(limit) = effect else {
            return (None, shadow && spec.sets_only_cost());
        };
        let named = |owner: &str| Some(self.namer(at, root_at, limit, owner));
        let owner = self.all[self.bucket_owner(at, root_at, limit)].spec();
        if !shadow {
            // What a shadow rule counts must not deny its overrides' calls, so they get buckets under
            // another name. It has a space, so it cannot be any rule's name.
            return match owner.mode {
                Mode::Shadow => (named(&format!("{} overrides", owner.name)), false),
                Mode::Enforce | Mode::Off => (named(&owner.name), false),
            };
        }
        let enforced = named(&owner.name);
        let mut above = self.chain(at).skip(1);
        match above.any(|other| self.namer_if_enforced(other, root_at) == enforced) {
            true => (enforced, true),
            false => (named(&spec.name), false),
        }
    }

    /// `None` for a valid rule that is not active, or whose root is not.
    pub(super) fn link(
        &self,
        at: usize,
        now: Timestamp,
    ) -> Result<Option<(Order, Box<Rule>)>, RuleError> {
        let (root_at, depth) = self.root_of(at)?;
        let (draft, root) = (&self.all[at], &self.all[root_at]);
        let (spec, fields) = (draft.spec(), draft.spec().under(root.spec()));
        let effect = effect(spec, root.spec())?;
        check_placeholders(spec, root.spec())?;
        if !spec.is_active(now) || !root.spec().is_active(now) {
            return Ok(None);
        }

        let shadow = spec.mode == Mode::Shadow;
        let family = root_at as u32;
        let (namer, inherits_usage) = self.buckets(at, root_at, &effect);
        let rank = Rank {
            depth: depth as u8,
            exact_terms: draft.terms.iter().filter(|term| term.is_exact()).count() as u8,
            narrowness: draft.terms.iter().map(Term::narrowness).sum::<usize>() as u32,
            blocks: matches!(effect, Effect::Block(_)),
        };
        let written = Written {
            per: draft.per_under(root),
            definition: draft.definition.clone(),
            terms: draft.terms.clone(),
            root: (depth > 0).then(|| root.definition.clone()),
            root_terms: (depth > 0).then(|| root.terms.clone()),
            family,
            rank,
            sets_only_cost: spec.sets_only_cost(),
            inherits_usage,
            namer,
        };
        let role = if shadow { Role::Shadow } else { Role::Enforce };
        let id = RuleId::new(spec.domain(), &spec.name);
        let mut rule = Rule::new(id, effect, role, Kind::Written(written));
        rule.cost = fields.cost();
        rule.on_failure = *fields.on_failure;
        rule.lease = *fields.lease;
        if fields.algorithm() != Algorithm::Concurrency {
            rule.unit = fields.unit.as_deref().map(Box::from);
            rule.lockout = fields
                .lockout
                .map_or(0, |time| (time.micros() / 1_000) as u32);
        }
        if fields.algorithm().is_window() {
            rule.aligner = Some(Aligner::new(&fields)?)
                .filter(Aligner::reads_entries)
                .map(Box::new);
        }
        Ok(Some(((family, Reverse(rank)), rule.into())))
    }
}
