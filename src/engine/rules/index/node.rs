//! A place in the index's trie.

use smallvec::SmallVec;

/// For one look-up in a large table, or for putting one term in order.
pub(super) const STEPS_A_LOOKUP: usize = 20;

pub(super) type TermNumber = u32;
pub(super) type Numbers = SmallVec<u32, 8>;

#[derive(Default)]
pub(super) struct Node {
    pub id: u32,
    pub has_children: bool,
    pub has_forks: bool,
    /// The rules whose terms are exactly the path to here.
    pub rules: SmallVec<u32, 2>,
}
