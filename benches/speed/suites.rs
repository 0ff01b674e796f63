//! Runs each suite by its name. Outside `production`, targets against a peer were set for Limitador.

mod admin;
mod callers;
mod cases;
mod events;
mod fleet;
mod footprint;
mod holds;
mod latency;
mod layer;
mod overload;
mod production;
mod proxy;
mod replay;
mod rules;
mod spring;
mod throughput;
mod transport;
mod windows;

use anyhow::Result;
use clap::ValueEnum;

use crate::lab::Lab;
use crate::options::Suite;

impl Suite {
    pub async fn run(self, lab: &Lab) -> Result<()> {
        match self {
            Self::Production => production::production(lab).await,
            Self::Overload => overload::overload(lab).await,
            Self::Core => throughput::core(lab).await,
            Self::Hot => throughput::hot(lab).await,
            Self::Holds => holds::holds(lab).await,
            Self::Windows => windows::windows(lab).await,
            Self::Four => throughput::four(lab).await,
            Self::Apis => transport::apis(lab).await,
            Self::Http1 => transport::http1(lab).await,
            Self::Lone => latency::lone(lab).await,
            Self::Rules => rules::many(lab).await,
            Self::Reload => rules::reload(lab).await,
            Self::Callers => callers::callers(lab).await,
            Self::Connections => transport::connections(lab).await,
            Self::Cluster => transport::cluster(lab).await,
            Self::Envoy => proxy::envoy(lab).await,
            Self::Layer => layer::layer(lab).await,
            Self::Proxies => proxy::forward_auth(lab).await,
            Self::Spring => spring::spring(lab).await,
            Self::Footprint => footprint::footprint(lab).await,
            Self::Fleet => fleet::fleet(lab).await,
            Self::Sizes => throughput::sizes(lab).await,
            Self::Bookkeeping => admin::bookkeeping(lab).await,
            Self::Replay => replay::replay(lab).await,
            Self::Events => events::events(lab).await,
            Self::Admin => {
                admin::many_rules(lab).await?;
                admin::many_callers(lab).await
            }
            Self::All => {
                for suite in Self::value_variants() {
                    if !matches!(suite, Self::All) {
                        Box::pin(suite.run(lab)).await?;
                    }
                }
                Ok(())
            }
        }
    }
}
