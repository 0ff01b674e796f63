//! The load generator. It shares a core with Redis, so it speaks just enough HTTP to cost a small
//! part of what a client library would, and it sleeps rather than spins.

mod connection;
mod generator;
mod gubernator;
mod http1;
mod http2;
mod pool;
mod protocol;
mod results;
mod shape;
mod work;

pub use self::connection::mutual_tls;
pub use self::generator::Generator;
pub use self::results::{Answer, Results};
pub use self::shape::Load;
pub use self::work::{KEY, Order, Work};
