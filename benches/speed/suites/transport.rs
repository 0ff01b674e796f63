//! Top rates for different ways into the server and out to Redis.

use anyhow::{Context, Result};

use super::cases::{IN_MEMORY, ON_REDIS, callers, from_envoy, usual_load};
use crate::lab::{Case, Lab};
use crate::launch::LEASE;
use crate::load::{Load, Work, mutual_tls};
use crate::support::Pki;
use crate::table::{BUSIEST_NODE, EXACT, RATE, REDIS_CPU, Row, SERVER_CPU, Table, Target};

pub async fn apis(lab: &Lab) -> Result<()> {
    let server = lab.on_redis(lab.settings()).await?;
    let rategate = server.rategate.as_ref().context("not rategate")?;
    let http = server.at(rategate.http_addr.parse()?);
    let keys = lab.size(100_000);
    let cases = [
        Case::new("Envoy's API", &server, usual_load(lab)),
        Case::new(
            "Route/key RPC",
            &server,
            Load::full(&Work::route_key("orders", keys)),
        ),
        Case::new(
            "JSON over HTTP/2",
            &http,
            Load::full(&Work::json_over_http2("orders", keys)),
        ),
        Case::new(
            "JSON over HTTP/1.1, 256 connections",
            &http,
            Load::full(&Work::json_over_http1("orders", keys)),
        ),
        Case::new(
            "Envoy's API, 256 connections",
            &server,
            usual_load(lab).spread(256, 256),
        ),
    ];
    let rows = lab.compare("The APIs", &cases).await?;
    rows[1].versus(&rows[0], RATE, Target::AtLeast(0.9));
    rows[2].versus(&rows[0], RATE, Target::AtLeast(0.5));
    rows[3].versus(&rows[0], RATE, Target::AtLeast(0.5));
    rows[3].versus(&rows[4], RATE, Target::None);
    Ok(())
}

pub async fn http1(lab: &Lab) -> Result<()> {
    let settings = lab
        .settings()
        .args(["--auth-domain", "bench", "--auth-entry", "user=X-User"]);
    let mut servers = vec![("Empty hyper handler", lab.http1_ceiling().await?)];
    for (name, server) in [
        (IN_MEMORY, lab.in_memory(settings.clone()).await?),
        (ON_REDIS, lab.on_redis(settings).await?),
    ] {
        let addr = server
            .rategate
            .as_ref()
            .context("not rategate")?
            .http_addr
            .parse()?;
        servers.push((name, server.at(addr)));
    }
    let keys = lab.size(100_000);
    for (api, work) in [
        ("Forward auth", Work::forward_auth(keys)),
        ("/v1/check", Work::json_over_http1("orders", keys)),
    ] {
        let cases = Vec::from_iter(
            servers
                .iter()
                .map(|(name, server)| Case::new(*name, server, Load::full(&work))),
        );
        let rows = lab
            .compare(&format!("{api} over HTTP/1.1, 256 connections"), &cases)
            .await?;
        for row in &rows[1..] {
            row.versus(&rows[0], RATE, Target::AtLeast(0.9));
        }
    }
    Ok(())
}

pub async fn connections(lab: &Lab) -> Result<()> {
    let pki = Pki::new();
    let (identity, client) = (pki.issue("rategate"), pki.issue("client"));
    let tls = lab
        .settings()
        .args(["--tls-cert", &identity.cert, "--tls-key", &identity.key])
        .args(["--tls-client-ca", &pki.ca]);
    let (plain, tls) = (
        lab.on_redis(lab.settings()).await?,
        lab.on_redis(tls).await?,
    );
    let load = || usual_load(lab);
    let cases = [
        Case::new("1 connection", &plain, load()),
        Case::new("16 connections", &plain, load().spread(16, 256)),
        Case::new(
            "1,000 connections, a call on each",
            &plain,
            load().spread(1000, 1000),
        ),
        Case::new(
            "Mutual TLS",
            &tls,
            load().tls(mutual_tls(&pki.ca, &client)?),
        ),
        // What so many sockets cost any tonic server.
        Case::new(
            "Empty handler, 1,000 connections",
            &lab.ceiling().await?,
            load().spread(1000, 1000),
        ),
    ];
    let rows = lab.compare("Connections", &cases).await?;
    let ours = &rows[..4];
    let rate = |row: &Row| row.median(RATE).unwrap_or_default();
    let best = ours
        .iter()
        .max_by(|a, b| rate(a).total_cmp(&rate(b)))
        .context("no rows")?;
    for row in ours.iter().filter(|row| row.name != best.name) {
        row.versus(best, RATE, Target::AtLeast(0.75));
    }
    rows[2].versus(&rows[4], RATE, Target::None);
    Ok(())
}

pub async fn cluster(lab: &Lab) -> Result<()> {
    let cases = [
        Case::new(
            "One Redis",
            &lab.on_redis(lab.settings()).await?,
            usual_load(lab),
        ),
        Case::new(
            "Cluster of three",
            &lab.on_cluster(lab.settings(), 3).await?,
            usual_load(lab),
        ),
    ];
    let rows = lab.compare("Redis Cluster", &cases).await?;
    rows[1].versus(&rows[0], SERVER_CPU, Target::AtMost(2.0));

    println!(
        "\n## A Cluster of three, with a limit for each caller and one for all, at 20,000 calls a second\n"
    );
    let leases = format!("Leases of {LEASE}");
    let mut cases = Vec::new();
    for (name, settings) in [("No leases", lab.settings()), (&leases, lab.with_leases())] {
        let case = from_envoy(
            name,
            &lab.on_cluster(settings, 3).await?,
            &callers(lab, false),
            64,
        );
        cases.push(case.with_load(case.load.clone().per_second(20_000.0)));
    }
    let rows = lab.measure(&cases, lab.timing(3, 4)).await?;
    Table::new(&rows, &[EXACT, REDIS_CPU, BUSIEST_NODE]).print();
    Ok(())
}
