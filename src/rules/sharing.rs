//! Token buckets that a rule and its overrides use in turn.
//!
//! An override such as `plan=pro` applies to some calls of a bucket and not to others. A call under
//! the smaller limit must then leave alone what the larger has used, where after an edit it would
//! forget the excess.

use std::cmp::Reverse;

use super::rule::Kind;
use super::{Effect, Rule, Term};
use crate::bucket::{Algorithm, Limit};

struct Member<'a> {
    limit: &'a mut Limit,
    per: &'a [String],
    /// It has a term that can hold for one call of a bucket and fail for the next.
    comes_and_goes: bool,
}

/// Gives each limit of a family the hold that the larger ones need.
pub(super) fn set_holds(family: &mut [Rule]) {
    let mut members: Vec<_> = family.iter_mut().filter_map(Member::of).collect();
    members.sort_unstable_by_key(|member| (member.per, Reverse(member.limit.ceiling())));
    for of_bucket in members.chunk_by_mut(|a, b| a.per == b.per) {
        // The longest refills among the larger limits: of all, and of those that come and go.
        let (mut of_all, mut of_passing) = (0, 0);
        for equals in of_bucket.chunk_by_mut(|a, b| a.limit.ceiling() == b.limit.ceiling()) {
            for member in &mut *equals {
                let hold = if member.comes_and_goes {
                    of_all
                } else {
                    of_passing
                };
                *member.limit = member.limit.with_hold(hold);
            }
            for member in equals {
                of_all = of_all.max(member.limit.refill_time());
                if member.comes_and_goes {
                    of_passing = of_passing.max(member.limit.refill_time());
                }
            }
        }
    }
}

impl<'a> Member<'a> {
    fn of(rule: &'a mut Rule) -> Option<Self> {
        let (Effect::Limit(limit), Kind::Written(written)) = (&mut rule.effect, &rule.kind) else {
            return None;
        };
        let varies = |term: &Term| !written.per.iter().any(|key| key == term.key());
        (limit.algorithm() == Algorithm::TokenBucket).then(|| Self {
            limit,
            per: &written.per,
            comes_and_goes: written.root_terms.is_some() && written.terms.iter().any(varies),
        })
    }
}
