//! The service on each kind of store.

use futures_util::future::join_all;
use serde_json::Value;

use super::{Rategate, Redis, http, rategate, run};

/// Two replicas on a Redis. Without one, each has its own buckets, so both are the same.
pub struct Fleet {
    pub replicas: Vec<Rategate>,
    pub redis: Vec<Redis>,
}

impl Fleet {
    pub async fn on(rules: &str, nodes: usize) -> Self {
        let settings =
            Rategate::builder()
                .rules(rules)
                .args(["--admin-token", "t", "--redis-timeout", "1s"]);
        let (redis, settings) = match nodes {
            0 => {
                return Self {
                    replicas: vec![settings.start().await],
                    redis: Vec::new(),
                };
            }
            1 => {
                let redis = Redis::start().await;
                let settings = settings.redis(&redis);
                (vec![redis], settings)
            }
            _ => {
                let nodes = Redis::start_cluster(nodes, &[]).await;
                let url = Redis::cluster_url(&nodes);
                (nodes, settings.args(["--redis-url", &url]))
            }
        };
        let replicas = join_all([settings.start(), settings.start()]).await;
        Self { replicas, redis }
    }

    pub fn replica(&self, number: usize) -> &Rategate {
        &self.replicas[number % self.replicas.len()]
    }

    pub async fn post(&self, replica: usize, path: &str, body: Value) -> Value {
        let url = format!("http://{}/v1/{path}", self.replica(replica).http_addr);
        let response = http().build().unwrap().post(url).json(&body).send().await;
        response.unwrap().json().await.unwrap()
    }

    pub async fn cli(&self, line: &str) -> (i32, String) {
        let (server, mut words) = (self.replica(0), Vec::from_iter(line.split(' ')));
        words.extend(match words[0] {
            "check" | "settle" | "usage" => vec!["--addr", &server.grpc_addr],
            _ => vec!["--admin-addr", &server.admin_addr, "--admin-token", "t"],
        });
        let output = run(rategate(&words)).await;
        (output.code, output.stdout + &output.stderr)
    }
}
