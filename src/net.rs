//! Listeners, TLS and connections. It knows nothing of what the calls on them mean.

mod budget;
mod connection;
mod listener;
mod metered;
mod throttle;
mod tls;
mod write_timeout;

pub use self::budget::{Account, Budget, OverBudget, Share};
pub use self::connection::{Connection, Connections, Protocol};
pub use self::listener::{Address, Listener, OptionalAddress};
pub use self::metered::Handler;
pub use self::tls::{Tls, read_file};
