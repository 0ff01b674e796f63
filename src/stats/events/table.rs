//! A bounded map of events, in which a flood on one rule leaves room for the others.

use foldhash::HashMap;

use super::event::EventKind;

/// What events are folded by.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub group: Group,
    /// The bucket or, for a block, a hash of the caller's values.
    pub subject: u128,
}

/// Those that share room.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Group {
    pub rule: u64,
    pub kind: EventKind,
    /// A `near_limit` that has probably been reported already, and must not crowd out the new ones.
    pub is_doubtful: bool,
}

pub(super) struct Table<V> {
    /// Each with its weight.
    items: HashMap<Key, (V, usize)>,
    group_weights: HashMap<Group, usize>,
    weight: usize,
    capacity: usize,
}

impl<V> Table<V> {
    pub fn new(capacity: usize) -> Self {
        Self {
            items: HashMap::default(),
            group_weights: HashMap::default(),
            weight: 0,
            capacity,
        }
    }

    /// The first half is for anyone. The second is for groups that hold under 1/64 of the whole.
    pub fn has_room(&self, group: Group) -> bool {
        let held = || self.group_weights.get(&group).copied().unwrap_or(0);
        self.weight < self.capacity / 2
            || self.weight < self.capacity && held() < self.capacity / 64
    }

    /// Whether there is room, or the item that it would replace weighs as much.
    pub fn fits(&self, key: &Key, weight: usize) -> bool {
        self.has_room(key.group) || self.items.get(key).is_some_and(|item| weight <= item.1)
    }

    pub fn get_mut(&mut self, key: &Key) -> Option<&mut V> {
        self.items.get_mut(key).map(|(value, _)| value)
    }

    /// The caller checks for room first, which saves making a value that would be dropped.
    pub fn insert(&mut self, key: Key, value: V, weight: usize) {
        let replaced = self.items.insert(key, (value, weight));
        let freed = replaced.map_or(0, |(_, weight)| weight);
        for total in [
            &mut self.weight,
            self.group_weights.entry(key.group).or_default(),
        ] {
            *total = *total + weight - freed;
        }
    }

    /// Removes and returns the items that `is_wanted` picks.
    pub fn extract(&mut self, mut is_wanted: impl FnMut(&Key, &mut V) -> bool) -> Vec<(Key, V)> {
        let mut extracted = Vec::new();
        for (key, (value, weight)) in self
            .items
            .extract_if(|key, item| is_wanted(key, &mut item.0))
        {
            self.weight -= weight;
            self.group_weights
                .entry(key.group)
                .and_modify(|held| *held -= weight);
            extracted.push((key, value));
        }
        self.group_weights.retain(|_, held| *held > 0);
        extracted
    }

    /// Empties it in one step, so that a worker's lock is held only for that long.
    pub fn take(&mut self) -> impl Iterator<Item = (Key, V)> + use<V> {
        let Self { items, .. } = std::mem::replace(self, Self::new(self.capacity));
        items.into_iter().map(|(key, (value, _))| (key, value))
    }
}
