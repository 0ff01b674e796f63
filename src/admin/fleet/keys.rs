//! Encrypts what replicas tell each other about callers, with secrets that they have already.
//!
//! A message has a random key of its own, which is wrapped under each of the sender's secrets. So a
//! replica can read it if the two share any one secret.

use std::num::NonZeroU32;

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::pbkdf2::{self, PBKDF2_HMAC_SHA256};
use parking_lot::Mutex;

/// Whoever reads Redis can test guesses at a secret, so each guess is made slow.
const ROUNDS: NonZeroU32 = NonZeroU32::new(200_000).expect("it is not zero");
const SALT: &[u8] = b"rategate fleet 1";
const TAG_BYTES: usize = 16;
const WRAPPED_KEY_BYTES: usize = NONCE_LEN + size_of::<Key>() + TAG_BYTES;

type Key = [u8; 32];
type Secret = Vec<u8>;

pub struct Keys {
    secrets: Box<dyn Fn() -> Vec<Secret> + Send + Sync>,
    derived: Mutex<Vec<(Secret, Key)>>,
}

impl Keys {
    /// `secrets` is asked at each use, so they may change. There are a few at most.
    pub fn new(secrets: impl Fn() -> Vec<Secret> + Send + Sync + 'static) -> Self {
        Self {
            secrets: Box::new(secrets),
            derived: Mutex::default(),
        }
    }

    /// `None` without a secret. The message opens only with the same `subject`.
    pub(super) fn seal(&self, subject: &[u8], message: &[u8]) -> Option<Vec<u8>> {
        let (keys, own_key) = (self.current(), random::<32>()?);
        let mut sealed = vec![u8::try_from(keys.len()).ok().filter(|&count| count > 0)?];
        for key in &keys {
            sealed.extend(encrypt(key, subject, &own_key)?);
        }
        sealed.extend(encrypt(&own_key, subject, message)?);
        Some(sealed)
    }

    pub(super) fn open(&self, subject: &[u8], sealed: &[u8]) -> Option<Vec<u8>> {
        let (count, rest) = sealed.split_first()?;
        let (wrapped, message) = rest.split_at_checked(usize::from(*count) * WRAPPED_KEY_BYTES)?;
        let own_key = self.current().iter().find_map(|key| {
            let mut wrapped = wrapped.chunks(WRAPPED_KEY_BYTES);
            wrapped.find_map(|wrapped| decrypt(key, subject, wrapped))
        })?;
        decrypt(&own_key, subject, message)
    }

    fn current(&self) -> Vec<Key> {
        let derived = &mut *self.derived.lock();
        let with_key = |secret: Secret| {
            let known = derived.iter().find(|(known, _)| *known == secret);
            let key = known.map_or_else(|| derive(&secret), |(_, key)| *key);
            (secret, key)
        };
        *derived = (self.secrets)().into_iter().map(with_key).collect();
        derived.iter().map(|(_, key)| *key).collect()
    }
}

fn derive(secret: &[u8]) -> Key {
    let mut key = Key::default();
    pbkdf2::derive(PBKDF2_HMAC_SHA256, ROUNDS, SALT, secret, &mut key);
    key
}

fn random<const N: usize>() -> Option<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).ok().map(|()| bytes)
}

fn cipher(key: &[u8]) -> Option<LessSafeKey> {
    UnboundKey::new(&AES_256_GCM, key)
        .ok()
        .map(LessSafeKey::new)
}

fn encrypt(key: &[u8], subject: &[u8], plain: &[u8]) -> Option<Vec<u8>> {
    let (nonce, mut text) = (random::<NONCE_LEN>()?, plain.to_vec());
    let unique = Nonce::assume_unique_for_key(nonce);
    cipher(key)?
        .seal_in_place_append_tag(unique, Aad::from(subject), &mut text)
        .ok()?;
    Some([&nonce[..], &text].concat())
}

fn decrypt(key: &[u8], subject: &[u8], sealed: &[u8]) -> Option<Vec<u8>> {
    let (nonce, text) = sealed.split_first_chunk::<NONCE_LEN>()?;
    let (nonce, mut text) = (Nonce::assume_unique_for_key(*nonce), text.to_vec());
    let plain = cipher(key)?.open_in_place(nonce, Aad::from(subject), &mut text);
    plain.ok().map(|plain| plain.to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys(secrets: &'static [&str]) -> Keys {
        Keys::new(move || secrets.iter().map(|s| s.as_bytes().to_vec()).collect())
    }

    #[test]
    fn any_one_shared_secret_opens_a_whole_message_on_its_subject() {
        let sealed = keys(&["a", "b"]).seal(b"1", b"key=ann").unwrap();
        let reader = keys(&["c", "b"]);
        assert_eq!(reader.open(b"1", &sealed).unwrap(), b"key=ann");
        assert_eq!(reader.open(b"2", &sealed), None);
        assert!((0..sealed.len()).all(|cut| reader.open(b"1", &sealed[..cut]).is_none()));
        assert_eq!(keys(&["c"]).open(b"1", &sealed), None);
        assert_eq!(keys(&[]).seal(b"1", b"key=ann"), None);
    }
}
