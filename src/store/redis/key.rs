//! The Redis key of a bucket: `PREFIX VERSION {TAG} DIGEST`, such as `rg:1{x7}` and 22 characters.
//!
//! With the default prefix that is 30 bytes, the most that fits a 32-byte allocation in Redis.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use crate::engine::bucket::BucketId;

/// Changes whenever the digest or the stored value changes its meaning.
const FORMAT_VERSION: u8 = b'1';
const DIGEST_LENGTH: usize = 22;

/// The 64 hash tags, of two characters each. A script's keys must share a Cluster slot, so having
/// few tags lets many calls share a script. The tags' slots are about 16,384 / 64 = 256 apart,
/// which spreads them evenly over the nodes.
const TAGS: &[u8; 2 * TAG_COUNT] = b"\
    mmI49iLY8DJ9BlZ5HbkvJBiVYCzWIOxwnCMWlcOwmNrZ9JK7KLztIlm5HAkUJaiu\
    Oik0MI8yLdopNDx1jfIrhFKRikXSygZsLGoSNgmssJBrqji3iHXpyDO1jEIQheKq";
pub(super) const TAG_COUNT: usize = BucketId::PARTITIONS;

fn tag_text(tag: usize) -> &'static [u8] {
    &TAGS[2 * tag..][..2]
}

pub(super) fn slot_of(tag: usize) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(tag_text(tag)) % 16_384
}

/// What all keys with this hash tag start with. No bucket has this key.
pub(super) fn routing_key(prefix: &str, tag: usize) -> Vec<u8> {
    [
        prefix.as_bytes(),
        &[FORMAT_VERSION],
        b"{",
        tag_text(tag),
        b"}",
    ]
    .concat()
}

/// A key of the replicas' roster. All have the first hash tag, so that one script can use any.
pub(super) fn roster_key(prefix: &str, name: impl std::fmt::Display) -> String {
    format!("{prefix}fleet{{{}}}{name}", tag_text(0).escape_ascii())
}

/// Writes keys into one buffer, which holds the prefix throughout.
pub(super) struct KeyWriter(Vec<u8>);

impl KeyWriter {
    pub fn new(prefix: &str) -> Self {
        let rest: [&[u8]; 3] = [&[FORMAT_VERSION], b"{..}", &[0; DIGEST_LENGTH]];
        Self([prefix.as_bytes(), &rest.concat()].concat())
    }

    pub fn key_length(&self) -> usize {
        self.0.len()
    }

    pub fn key(&mut self, bucket: BucketId) -> &[u8] {
        let digest = self.0.len() - DIGEST_LENGTH;
        self.0[digest - 3..digest - 1].copy_from_slice(tag_text(bucket.partition()));
        URL_SAFE_NO_PAD
            .encode_slice(bucket.0.to_be_bytes(), &mut self.0[digest..])
            .expect("16 bytes are 22 characters");
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tags_are_evenly_spaced_over_the_slots() {
        for tag in 0..TAG_COUNT {
            assert!(usize::from(slot_of(tag)).abs_diff(tag * 256 + 128) < 32);
        }
    }

    #[test]
    fn the_key_format_is_stable() {
        let key = KeyWriter::new("rg:").key(BucketId(1)).to_vec();
        assert_eq!(key, b"rg:1{I4}AAAAAAAAAAAAAAAAAAAAAQ");
    }
}
