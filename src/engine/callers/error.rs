//! The limits on a caller's fields, and every reason for which a caller can be invalid.

// The table's constraints have the same limits.
pub(super) const MAX_DOMAIN: usize = 512;
pub(super) const MAX_KEY: usize = 256;
pub(super) const MAX_VALUE: usize = 1024;
pub(super) const MAX_ADDS: usize = 32;
pub(super) const MAX_ADDS_BYTES: usize = 4096;
/// Entries such as `rategate.hold` are read before the lookup, and take no part in matching.
pub(super) const RESERVED: &str = "rategate.";

/// None of these quotes the row, since an API key may have been put in any of its fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CallerError {
    #[error("`domain` must be 1 to {MAX_DOMAIN} bytes, with no control characters")]
    Domain,
    #[error(
        "`entry` must be an entry's key, such as `key`: 1 to {MAX_KEY} bytes with no `=`, \
         control characters or outer spaces, and not starting with `{RESERVED}`"
    )]
    Entry,
    #[error("`value` must be 1 to {MAX_VALUE} bytes, with no control characters")]
    Value,
    #[error("`value` starts with `sha256:`, so 64 hexadecimal digits must follow")]
    Digest,
    #[error("`value` starts as an address range, but is not one such as 10.8.0.0/16")]
    Range,
    #[error("`value` is not an address or a range such as 10.8.0.0/16")]
    Address,
    #[error("`adds` may have {MAX_ADDS} items and {MAX_ADDS_BYTES} bytes at most")]
    TooManyAdds,
    #[error("item {0} of `adds` must be `key=value`, with no control characters")]
    Add(usize),
    #[error(
        "the key of item {0} of `adds` must be 1 to {MAX_KEY} bytes, and not start with `{RESERVED}`"
    )]
    AddedKey(usize),
    #[error("item {0} of `adds` has the same key as an earlier one")]
    RepeatedKey(usize),
}
