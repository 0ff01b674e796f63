//! The replicas that share a Redis, as one.
//!
//! Each replica renews its entry in Redis's roster on a heartbeat, which also fetches the requests
//! that others have posted. To a question it answers with an encrypted report of its traffic, and to
//! a reset by forgetting those buckets. Its entry then says how far it has got. So nothing about
//! callers is published while nobody asks.

mod heartbeat;
mod keys;
mod member;
mod peers;

pub use self::heartbeat::Heartbeat;
pub use self::keys::Keys;
pub use self::member::{Local, Member};
pub use self::peers::{Coverage, Fleet};
