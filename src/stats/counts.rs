//! One rule's decisions.

use std::sync::Arc;

use foldhash::HashMap;

use crate::engine::rules::RuleId;

/// A rule that had room in a call that another rule denied counts nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct RuleCounts {
    pub allowed: u64,
    pub denied: u64,
    pub shadow_denied: u64,
    /// Allowed, and left the bucket nearly empty.
    pub near_limit: u64,
    /// An entry that should have aligned the window was missing or unreadable.
    pub unaligned: u64,
}

impl std::ops::AddAssign for RuleCounts {
    fn add_assign(&mut self, more: Self) {
        self.allowed = self.allowed.saturating_add(more.allowed);
        self.denied = self.denied.saturating_add(more.denied);
        self.shadow_denied = self.shadow_denied.saturating_add(more.shadow_denied);
        self.near_limit = self.near_limit.saturating_add(more.near_limit);
        self.unaligned = self.unaligned.saturating_add(more.unaligned);
    }
}

/// Clones the key only when it is new: its reference count is shared by all workers.
pub fn entry<'a, T: Default>(map: &'a mut HashMap<Arc<RuleId>, T>, id: &Arc<RuleId>) -> &'a mut T {
    if !map.contains_key(id) {
        return map.entry(id.clone()).or_default();
    }
    map.get_mut(id).expect("it was just found")
}
