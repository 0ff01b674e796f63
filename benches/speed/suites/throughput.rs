//! Top rates for different keys and descriptors.

use anyhow::Result;

use super::cases::{CEILING, IN_MEMORY, ON_REDIS, peer_case, peers_on_redis, users, usual_load};
use crate::lab::{Case, Lab};
use crate::load::{Answer, KEY, Load, Work};
use crate::table::{MEMORY, RATE, REDIS_CPU, REDIS_LOAD, SERVER_CPU, Table, Target};

pub async fn core(lab: &Lab) -> Result<()> {
    let load = usual_load(lab);
    let peers = lab.options.peers.iter().filter(|peer| !peer.is_gubernator);
    let peers: Vec<_> = peers.collect();
    let mut cases = vec![
        Case::new(CEILING, &lab.ceiling().await?, load.clone()),
        Case::new(ON_REDIS, &lab.on_redis(lab.settings()).await?, load.clone()),
        Case::new(
            IN_MEMORY,
            &lab.in_memory(lab.settings()).await?,
            load.clone(),
        ),
    ];
    cases.extend(peers.iter().map(|peer| peer_case(peer, &load)));
    for binary in &lab.options.binary[1..] {
        let server = lab.on_redis(lab.settings().program(binary)).await?;
        cases.push(Case::new(
            format!("{}, Redis", binary.display()),
            &server,
            load.clone(),
        ));
    }

    let rows = lab.compare("One descriptor", &cases).await?;
    let [ceiling, redis, memory] = [0, 1, 2].map(|row| &rows[row]);
    let (peer_rows, other_builds) = rows[3..].split_at(peers.len());
    redis.versus(ceiling, RATE, Target::AtLeast(0.85));
    memory.versus(ceiling, RATE, Target::AtLeast(0.9));
    for (peer, row) in peers.iter().zip(peer_rows) {
        if peer.redis.is_some() {
            redis.versus(row, RATE, Target::AtLeast(8.0));
            redis.versus(row, REDIS_CPU, Target::AtMost(0.4));
        } else {
            redis.versus(row, RATE, Target::AtLeast(1.7));
        }
    }
    for build in other_builds {
        for figure in [RATE, SERVER_CPU, REDIS_CPU] {
            build.versus(redis, figure, Target::None);
        }
    }
    Ok(())
}

pub async fn hot(lab: &Lab) -> Result<()> {
    let server = lab.on_redis(lab.settings()).await?;
    let cases = [
        Case::new(CEILING, &lab.ceiling().await?, usual_load(lab)),
        Case::new(
            "100,000 keys",
            &lab.on_redis(lab.settings()).await?,
            usual_load(lab),
        ),
        Case::new("One hot key", &server, Load::full(&users("hot", 1))),
        Case {
            expected: Answer::Denied,
            ..Case::new("One spent key", &server, Load::full(&users("spent", 1)))
        },
    ];
    let rows = lab.compare("One key", &cases).await?;
    for row in &rows[2..] {
        row.versus(&rows[0], RATE, Target::AtLeast(0.9));
        row.versus(&rows[1], REDIS_CPU, Target::AtMost(0.33));
    }

    println!("\n## A flood on a spent key, on a schedule\n");
    let floods = [("1,000 a second", 1e3), ("100,000 a second", 1e5)].map(|(name, rate)| Case {
        name: name.into(),
        ..cases[3].with_load(cases[3].load.clone().per_second(rate))
    });
    let rows = lab.measure(&floods, lab.timing(1, 1)).await?;
    Table::new(&rows, &[RATE, REDIS_LOAD]).print();
    rows[1].versus(&rows[0], REDIS_LOAD, Target::AtMost(1.0));
    Ok(())
}

pub async fn four(lab: &Lab) -> Result<()> {
    let descriptors = ["user", "device", "tenant", "session"].map(|entry| format!("{entry}={KEY}"));
    let load = Load::full(&Work::envoy("four", &descriptors, lab.size(25_000)));
    let server = lab.on_redis(lab.settings()).await?;
    let mut cases = vec![Case::new(ON_REDIS, &server, load.clone())];
    cases.extend(peers_on_redis(lab, &load));
    let rows = lab
        .compare("Four descriptors, 100,000 buckets", &cases)
        .await?;
    for peer in &rows[1..] {
        rows[0].versus(peer, RATE, Target::AtLeast(6.0));
    }
    Ok(())
}

pub async fn sizes(lab: &Lab) -> Result<()> {
    let keys = lab.size(100_000);
    let long_value = [format!("user={KEY:x>1024}")];
    let many: Vec<_> = (0..32).map(|n| format!("user={n}-{KEY}")).collect();
    let shapes = [
        ("100,000 keys", users("bench", keys)),
        ("10 keys", users("hot", 10)),
        ("5 million keys", users("bench", lab.size(5_000_000))),
        ("1 KB values", Work::envoy("bench", &long_value, keys)),
        (
            "32 descriptors",
            Work::envoy("bench", &many, keys.div_ceil(32)),
        ),
    ];
    let mut cases = Vec::new();
    for (name, work) in shapes {
        let server = lab.on_redis(lab.settings()).await?;
        cases.push(Case::new(name, &server, Load::full(&work)));
    }
    let rows = lab.compare("Other sizes and shapes", &cases).await?;
    for row in &rows[1..] {
        row.versus(&rows[0], RATE, Target::None);
        row.versus(&rows[0], MEMORY, Target::None);
    }
    Ok(())
}
