//! Listeners, TLS, connections and overload. It knows nothing of what the calls on them mean.

mod backlog;
mod budget;
mod connection;
mod deadline;
mod frame;
mod hpack;
mod intake;
mod listener;
mod metered;
mod overload;
mod shedder;
mod tls;
mod turns;
mod write_timeout;

pub use self::budget::{Budget, OverBudget, Share};
pub use self::connection::{Connection, Connections, Protocol};
pub use self::deadline::{Waited, grpc_timeout};
pub use self::listener::{Address, Listener, OptionalAddress};
pub use self::metered::Handler;
pub use self::tls::{Tls, read_file};
pub use self::turns::Turns;
