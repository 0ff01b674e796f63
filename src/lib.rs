//! rategate answers one question for Envoy and for backends: may this request go ahead?
//!
//! Rust backends need only [`client`], which has a client and a tower layer, and [`proto`], which
//! has the generated gRPC code. With `default-features = false` those are all that they compile.
//!
//! The other modules are the service itself, behind the default feature `service`, and may change in
//! any release. Each imports only those listed after it.

pub mod client;
pub mod proto;

#[cfg(feature = "service")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "service")]
#[doc(hidden)]
pub mod server;

#[cfg(feature = "service")]
#[doc(hidden)]
pub mod compat;
#[cfg(feature = "service")]
#[doc(hidden)]
pub mod offline;

#[cfg(feature = "service")]
#[doc(hidden)]
pub mod admin;
#[cfg(feature = "service")]
#[doc(hidden)]
pub mod api;

#[cfg(feature = "service")]
#[doc(hidden)]
pub mod net;

#[cfg(feature = "service")]
#[doc(hidden)]
pub mod limiter;

#[cfg(feature = "service")]
#[doc(hidden)]
pub mod stats;

#[cfg(feature = "service")]
#[doc(hidden)]
pub mod source;

#[cfg(feature = "service")]
#[doc(hidden)]
pub mod store;

#[cfg(feature = "service")]
#[doc(hidden)]
pub mod engine;
