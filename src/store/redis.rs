//! Buckets in Redis, shared by every replica.

mod access;
mod address;
mod batch;
mod batcher;
mod connection;
mod credentials;
mod dial;
mod errors;
mod evictions;
mod health;
mod key;
mod large_calls;
mod nodes;
mod queue;
mod roster;
mod round_trip;
mod sender;
mod settings;
mod shard_connection;
mod sharding;
mod store;
mod tls;
mod window;

pub use self::access::{Refusal, check_access};
pub use self::address::{AddressError, RedisAddress};
pub use self::evictions::watch_evictions;
pub use self::health::{Evictions, Health};
pub use self::roster::{Log, Requests, Roster, RosterError, Slot};
pub use self::settings::RedisSettings;
pub use self::sharding::Sharding;
pub use self::store::RedisStore;
pub use self::tls::TlsSettings;
