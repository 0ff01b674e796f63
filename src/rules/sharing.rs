//! Which limits take turns on the same buckets: a rule's, and those of its overrides.

use foldhash::HashMap;

use super::{Effect, Rule};
use crate::bucket::Sharing;

pub(super) fn note_sharing(family: &mut [Rule]) {
    let mut ceilings = HashMap::<_, (u64, u64)>::default();
    for rule in &*family {
        if let Some((buckets, ceiling)) = buckets_and_ceiling(rule) {
            let (least, most) = ceilings.entry(buckets).or_insert((ceiling, ceiling));
            (*least, *most) = (ceiling.min(*least), ceiling.max(*most));
        }
    }
    for rule in family {
        if let (Some((buckets, ceiling)), Effect::Limit(limit)) =
            (buckets_and_ceiling(rule), &mut rule.effect)
        {
            let (least, most) = ceilings[&buckets];
            *limit = limit.with_sharing(Sharing {
                with_smaller: least < ceiling,
                with_larger: most > ceiling,
            });
        }
    }
}

fn buckets_and_ceiling(rule: &Rule) -> Option<([u8; 32], u64)> {
    let Effect::Limit(limit) = rule.effect else {
        return None;
    };
    Some((rule.written()?.namer.as_ref()?.seed, limit.ceiling()))
}
