//! Spring Cloud Gateway on rategate, beside one on its own `RedisRateLimiter`. rategate shares the
//! gateway's core, so its work counts against it. The application, an Envoy, shares the load's.

use std::process::Command;

use anyhow::Result;
use serde_json::json;

use crate::lab::{Case, Lab};
use crate::load::{Load, Work};
use crate::server::{Server, loopback};
use crate::support::{Bootstrap, Gateway, Limiters, Redis};
use crate::table::{RATE, REDIS_CPU, Target};

/// The same limit as the gateway's route `user` gives its `RedisRateLimiter`.
const RULES: &str = "rules: [{name: user, match: [route=user, key], rate: 1, burst: 100000}]";
/// Each gateway gets this many turns under load before it is measured, each as long as ten rounds.
const WARM_UP_TURNS: u32 = 8;

pub async fn spring(lab: &Lab) -> Result<()> {
    let says_ok = json!({"match": {"prefix": "/"}, "direct_response": {"status": 200}});
    let (app, _app) = Bootstrap::new(json!([says_ok])).start().await;

    let rategate = lab.on_redis(lab.settings().rules(RULES)).await?;
    let mut command = Gateway::command(Limiters::Rategate, app);
    // A request that passed for want of an answer would count as a decision.
    command
        .arg(format!("-Drategate.address={}", rategate.addr))
        .args(["-Drategate.on-failure=deny", "-Drategate.timeout=10s"]);
    let gateway = start(lab, command).await?;
    let ours = Server {
        pid: gateway.pid,
        ..rategate.behind(gateway)
    };

    let redis = Redis::start().await;
    let mut command = Gateway::command(Limiters::Redis, app);
    command.arg(format!("-Dspring.data.redis.url={}", redis.url()));
    let theirs = Server {
        redis: vec![loopback(redis.port)],
        ..start(lab, command).await?
    };

    let load = Load::full(&Work::http_get(lab.size(10_000)));
    let cases = [
        Case::new("rategate", &ours, load.clone()),
        Case::new("RedisRateLimiter", &theirs, load),
    ];
    let turn = lab.options.seconds * 10;
    for _ in 0..WARM_UP_TURNS {
        for case in &cases {
            case.connect()?.run(case.order, |_, time| time >= turn)?;
        }
    }
    let title =
        "Through Spring Cloud Gateway: 10,000 keys, 256 connections (the server is the gateway)";
    let rows = lab.compare(title, &cases).await?;
    rows[0].versus(&rows[1], RATE, Target::AtLeast(1.0));
    rows[0].versus(&rows[1], REDIS_CPU, Target::AtMost(1.0));
    Ok(())
}

async fn start(lab: &Lab, command: Command) -> Result<Server> {
    let gateway = lab.cores.on_server(Gateway::start(command)).await?;
    // On a core that the load keeps full, the JIT would take many minutes to finish.
    lab.cores
        .move_to_load(gateway.process.pid(), "CompilerThre")?;
    Ok(Server::other(gateway.port, gateway.process.pid(), gateway))
}
