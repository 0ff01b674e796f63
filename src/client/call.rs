//! Short ways to write a call.

use std::hash::{BuildHasher, RandomState};

use crate::proto::v1::ShouldRateLimitRequest;

/// What to ask about a request. Its other fields, such as `domain` and `cost`, are public.
pub type Call = ShouldRateLimitRequest;

impl Call {
    /// The key may be any bytes, as a header's value may. Those that are not UTF-8 become U+FFFD,
    /// so such a key is still limited.
    pub fn new(route: impl Into<String>, key: impl AsRef<[u8]>) -> Self {
        Self {
            route: route.into(),
            key: String::from_utf8_lossy(key.as_ref()).into_owned(),
            ..Self::default()
        }
    }

    /// A further entry for rules to match, such as `plan`. Its value is read as the key is.
    #[must_use]
    pub fn with_attribute(mut self, name: impl Into<String>, value: impl AsRef<[u8]>) -> Self {
        let value = String::from_utf8_lossy(value.as_ref()).into_owned();
        self.attributes.insert(name.into(), value);
        self
    }

    /// What to charge the rules that have this `unit`.
    #[must_use]
    pub fn with_cost(mut self, unit: impl Into<String>, cost: u64) -> Self {
        self.costs.insert(unit.into(), cost);
        self
    }

    /// Gives it a hold with a new random id, which makes its costs estimates until it is settled.
    #[must_use]
    pub fn with_new_hold(mut self) -> Self {
        // Its keys come from the operating system, and differ each time.
        let random = RandomState::new();
        self.hold = format!("{:016x}{:016x}", random.hash_one(0), random.hash_one(1));
        self
    }
}
