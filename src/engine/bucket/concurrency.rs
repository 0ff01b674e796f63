//! The concurrency limit. Each hold leases one of `capacity` slots, and nothing else is ever in use.

use super::arithmetic::Arithmetic;
use super::fixed_window::FixedWindow;
use super::{Limit, Micros, Usage};

pub(super) struct Concurrency;

/// The usage says nothing of when slots end. The bucket's leases do, and its times come from those.
impl Arithmetic for Concurrency {
    fn advance(&self, _: &Limit, _: Usage, _: Micros) -> Usage {
        Usage::default()
    }

    fn lease_end(&self, _: &Limit, _: Usage, wanted: Micros) -> Micros {
        wanted
    }

    fn available_at(&self, _: &Limit, _: Usage, _: u64) -> Micros {
        0
    }

    fn full_at(&self, _: &Limit, _: Usage) -> Micros {
        0
    }

    fn refund(&self, usage: Usage, _: u64) -> Usage {
        usage
    }

    fn lapses_at(&self, _: &Limit, _: Usage) -> Micros {
        0
    }

    fn inherit(&self, own: Usage, inherited: Usage) -> Usage {
        FixedWindow.inherit(own, inherited)
    }
}
