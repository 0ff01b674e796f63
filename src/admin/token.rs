//! Bearer tokens, and the digests that stand for them.

use std::str::FromStr;

use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

const DIGEST_PREFIX: &str = "sha256:";

/// Only the token's digest is kept, so that comparing takes as long whatever the lengths.
#[derive(Clone)]
pub struct Token([u8; 32]);

#[derive(Debug, thiserror::Error)]
#[error("a token must be one or more visible ASCII characters, with no spaces")]
pub struct BadToken;

impl FromStr for Token {
    type Err = BadToken;

    fn from_str(text: &str) -> Result<Self, BadToken> {
        let text = text.trim();
        match !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic()) {
            true => Ok(Self(Sha256::digest(text).into())),
            false => Err(BadToken),
        }
    }
}

impl PartialEq for Token {
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

impl Token {
    /// A new token, and its text. That is hexadecimal, since one with a leading `-` would be
    /// taken for a flag.
    pub fn random() -> Result<(Self, String), getrandom::Error> {
        let mut random = [0; 16];
        getrandom::fill(&mut random)?;
        let text = hex::encode(random);
        Ok((Self(Sha256::digest(&text).into()), text))
    }

    pub(super) fn from_digest(text: &str) -> Option<Self> {
        let digits = text.strip_prefix(DIGEST_PREFIX)?;
        hex::FromHex::from_hex(digits).ok().map(Self)
    }

    pub(super) fn digest(&self) -> String {
        format!("{DIGEST_PREFIX}{}", hex::encode(self.0))
    }
}
