//! An immutable multimap from hashes to short texts, packed so that a million fit in some 80 MB.
//! An edited copy shares with the original every shard that the edit did not touch.

use std::sync::Arc;

const SHARD_BITS: u32 = 12;
const SHARDS: usize = 1 << SHARD_BITS;

#[derive(Clone)]
pub(super) struct Shards<K> {
    /// Empty while there are no items.
    shards: Vec<Shard<K>>,
    len: usize,
}

#[derive(Clone)]
struct Shard<K> {
    /// Sorted by hash.
    slots: Arc<[Slot<K>]>,
    /// The same order again, in a form so compact that a search seldom leaves one cache line.
    index: Arc<[Mark]>,
    /// In the order of the slots, so that each ends where the next begins.
    bytes: Arc<[u8]>,
}

#[derive(Clone, Copy)]
struct Slot<K> {
    hash: u64,
    key: K,
    start: u32,
    tag: u32,
}

/// With `start` here, a slot and its bytes are fetched from memory at the same time.
#[derive(Clone, Copy)]
struct Mark {
    /// The bits of the hash that follow those which pick the shard.
    hash: u32,
    start: u32,
}

#[derive(Clone, Copy)]
pub(super) struct Item<'a, K> {
    /// Must be evenly spread.
    pub hash: u64,
    pub key: K,
    pub tag: u32,
    pub bytes: &'a [u8],
}

/// The items of one shard while it is edited, in any order.
struct Draft<K> {
    slots: Vec<Slot<K>>,
    bytes: Vec<u8>,
}

pub(super) struct ShardsEdit<K> {
    base: Shards<K>,
    /// One for each shard, once the first is touched.
    drafts: Vec<Option<Draft<K>>>,
}

fn shard_of(hash: u64) -> usize {
    (hash >> (u64::BITS - SHARD_BITS)) as usize
}

fn within_shard(hash: u64) -> u32 {
    (hash << SHARD_BITS >> u32::BITS) as u32
}

fn item_at<'a, K: Copy>(slots: &[Slot<K>], bytes: &'a [u8], at: usize) -> Item<'a, K> {
    let end = slots
        .get(at + 1)
        .map_or(bytes.len(), |next| next.start as usize);
    slots[at].with(&bytes[slots[at].start as usize..end])
}

impl<K> Slot<K> {
    fn with(self, bytes: &[u8]) -> Item<'_, K> {
        let Self { hash, key, tag, .. } = self;
        Item {
            hash,
            key,
            tag,
            bytes,
        }
    }
}

/// While all rows are read, every shard is a draft, and doubling would waste a third of the memory.
fn make_room<T>(list: &mut Vec<T>, more: usize) {
    if list.capacity() - list.len() < more {
        list.reserve_exact(more + list.len() / 8);
    }
}

impl<K> Default for Shards<K> {
    fn default() -> Self {
        Self {
            shards: Vec::new(),
            len: 0,
        }
    }
}

impl<K: Copy> Shards<K> {
    pub fn len(&self) -> usize {
        self.len
    }

    /// The items with this hash.
    pub fn get(&self, hash: u64) -> impl Iterator<Item = Item<'_, K>> {
        let (shard, wanted) = (self.shards.get(shard_of(hash)), within_shard(hash));
        let (index, slots, bytes) =
            shard.map_or_default(|shard| (&*shard.index, &*shard.slots, &*shard.bytes));
        // The hash tells the place to within a few slots. A binary search would miss the cache at
        // every step.
        let mut first = ((u64::from(wanted) * index.len() as u64) >> u32::BITS) as usize;
        while first > 0 && index[first - 1].hash >= wanted {
            first -= 1;
        }
        while first < index.len() && index[first].hash < wanted {
            first += 1;
        }
        let places = (first..index.len()).take_while(move |&at| index[at].hash == wanted);
        places
            .filter(move |&at| slots[at].hash == hash)
            .map(move |at| {
                let end = index
                    .get(at + 1)
                    .map_or(bytes.len(), |next| next.start as usize);
                slots[at].with(&bytes[index[at].start as usize..end])
            })
    }

    pub fn iter(&self) -> impl Iterator<Item = Item<'_, K>> {
        self.shards.iter().flat_map(Shard::iter)
    }

    pub fn edit(&self) -> ShardsEdit<K> {
        ShardsEdit {
            base: self.clone(),
            drafts: Vec::new(),
        }
    }
}

impl<K: Copy> Shard<K> {
    fn iter(&self) -> impl Iterator<Item = Item<'_, K>> {
        (0..self.slots.len()).map(|at| item_at(&self.slots, &self.bytes, at))
    }
}

impl<K: Copy> Draft<K> {
    fn of<'a>(items: impl Iterator<Item = Item<'a, K>>) -> Self {
        let mut draft = Self {
            slots: Vec::new(),
            bytes: Vec::new(),
        };
        items.for_each(|item| draft.push(item));
        draft
    }

    fn push(
        &mut self,
        Item {
            hash,
            key,
            tag,
            bytes,
        }: Item<K>,
    ) {
        let start = self.bytes.len() as u32;
        make_room(&mut self.slots, 1);
        make_room(&mut self.bytes, bytes.len());
        self.slots.push(Slot {
            hash,
            key,
            start,
            tag,
        });
        self.bytes.extend_from_slice(bytes);
    }

    fn iter(&self) -> impl Iterator<Item = Item<'_, K>> {
        (0..self.slots.len()).map(|at| item_at(&self.slots, &self.bytes, at))
    }

    fn pack(&self) -> Shard<K> {
        let mut items: Vec<_> = self.iter().collect();
        items.sort_unstable_by_key(|item| item.hash);
        let Self { slots, bytes } = Self::of(items.into_iter());
        let mark = |slot: &Slot<K>| Mark {
            hash: within_shard(slot.hash),
            start: slot.start,
        };
        Shard {
            index: slots.iter().map(mark).collect(),
            slots: slots.into(),
            bytes: bytes.into(),
        }
    }
}

impl<K: Copy> ShardsEdit<K> {
    pub fn insert(&mut self, item: Item<K>) {
        self.draft(item.hash).push(item);
    }

    /// Removes the items with this hash whose keys `is_meant` accepts.
    pub fn remove(&mut self, hash: u64, is_meant: impl Fn(K) -> bool) {
        if self.base.get(hash).any(|item| is_meant(item.key)) {
            let draft = self.draft(hash);
            *draft = Draft::of(
                draft
                    .iter()
                    .filter(|item| item.hash != hash || !is_meant(item.key)),
            );
        }
    }

    fn draft(&mut self, hash: u64) -> &mut Draft<K> {
        let at = shard_of(hash);
        self.drafts.resize_with(SHARDS, || None);
        let stored = self.base.shards.get(at);
        self.drafts[at].get_or_insert_with(|| Draft::of(stored.into_iter().flat_map(Shard::iter)))
    }

    pub fn finish(self) -> Shards<K> {
        let Self { mut base, drafts } = self;
        let empty = Shard {
            slots: Arc::default(),
            index: Arc::default(),
            bytes: Arc::default(),
        };
        for (at, draft) in drafts.into_iter().enumerate() {
            if let Some(draft) = draft {
                base.shards.resize(SHARDS, empty.clone());
                base.len = base.len + draft.slots.len() - base.shards[at].slots.len();
                base.shards[at] = draft.pack();
            }
        }
        base
    }
}
