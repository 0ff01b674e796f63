//! The parts of a running service that its threads share, made from the settings.

use std::sync::Arc;

use super::profile::Profile;
use super::settings::{AdminAccess, Settings};
use crate::api::Readiness;
use crate::compat::DropIn;
use crate::engine::Policy;
use crate::limiter::{Limiter, Shared};
use crate::net::Connections;
use crate::source::Catalog;
use crate::source::postgres::Database;
use crate::stats::events::Events;
use crate::stats::{Stats, Traces};
use crate::store::redis::RedisSettings;
use crate::store::{AnyStore, Clock, Leases, MemoryStore, RedisStore};

pub(super) struct Server {
    pub settings: Settings,
    pub profile: Profile,
    pub shared: Arc<Shared>,
    pub stats: Arc<Stats>,
    pub redis: Option<Arc<RedisSettings>>,
    pub leases: Arc<Leases>,
    pub database: Option<Database>,
    pub admin: Option<AdminAccess>,
    pub events: Option<Arc<Events>>,
    pub traces: Option<Traces>,
    pub readiness: Readiness,
    /// On the decision ports.
    pub connections: Connections,
    /// On an HTTP port that has probes, which must not be full when the gRPC port is.
    pub probed_connections: Connections,
}

impl Server {
    pub async fn new(settings: Settings, drop_in: Option<DropIn>) -> anyhow::Result<Self> {
        let (rules, buckets) = (&settings.rules, &settings.buckets);
        let (admin, redis) = (settings.admin.access()?, buckets.redis()?.map(Arc::new));
        let (catalog, readiness) = (Arc::<Catalog>::default(), Readiness::new().await);
        let profile = Profile::new(drop_in, &settings, &catalog, redis.clone(), &readiness)?;

        let mut policy = Policy::new(
            buckets.on_redis_failure,
            rules.default_limit.0,
            rules.allows_empty_key(),
        );
        policy.limits_unknown_domains = profile.limits_unknown_domains;
        policy.lease = buckets.lease;
        let near_limit_ratio = settings.answers.near_limit_ratio;
        let stats = Arc::new(Stats::new(
            catalog.clone(),
            near_limit_ratio,
            admin.is_some(),
        ));
        let database = rules.database.read()?;
        let sink = settings.events.sink(database.as_ref())?;
        let events = sink.map(|sink| Arc::new(Events::new(sink, near_limit_ratio)));
        let mut shared = Shared {
            policy,
            catalog,
            memory: MemoryStore::new(buckets.max_local_buckets.get(), Clock::Real).into(),
            collectors: vec![stats.clone(), profile.collector.clone()],
        };
        shared
            .collectors
            .extend(events.clone().map(|events| events as _));
        Ok(Self {
            shared: shared.into(),
            stats,
            redis,
            leases: Arc::default(),
            database,
            events,
            admin,
            traces: profile.traces.clone().map(Traces::start).transpose()?,
            readiness,
            connections: settings.process.connections(),
            probed_connections: settings.process.connections(),
            settings,
            profile,
        })
    }

    /// With Redis connections of its own, on the current runtime.
    pub fn limiter(&self) -> anyhow::Result<Limiter> {
        let memory = self.shared.memory.clone();
        let store = match &self.redis {
            Some(settings) => {
                AnyStore::redis(RedisStore::start(settings)?, memory, self.leases.clone())
            }
            None => AnyStore::Memory(memory),
        };
        Ok(Limiter::new(self.shared.clone(), store))
    }
}
