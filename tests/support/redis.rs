//! A real `redis-server`.

use std::process::Command;

use redis::{FromRedisValue, RedisResult};
use tempfile::TempDir;
use tokio::net::TcpStream;

use super::{PATIENCE, Process, eventually, free_port};

pub struct Redis {
    pub process: Process,
    pub port: u16,
    /// Its working folder.
    pub dir: TempDir,
}

impl Redis {
    pub async fn start() -> Self {
        Self::start_with(&[]).await
    }

    /// With further arguments, such as `["--requirepass", "secret"]`.
    pub async fn start_with(args: &[&str]) -> Self {
        Self::start_on(free_port(), args).await
    }

    /// On a port taken earlier from [`free_port`]. `args` may begin with a configuration file.
    pub async fn start_on(port: u16, args: &[&str]) -> Self {
        let dir = TempDir::new().unwrap();
        let options = args.iter().position(|arg| arg.starts_with("--"));
        let (file, options) = args.split_at(options.unwrap_or(args.len()));
        let mut command = Command::new("redis-server");
        command
            .current_dir(&dir)
            .args(file)
            .args(["--bind", "127.0.0.1", "--port", &port.to_string()])
            .args(["--save", ""])
            .args(options);
        let process = Process::spawn(command);
        let mut redis = Self { process, port, dir };
        redis.wait_until_listening().await;
        redis
    }

    /// A Redis Cluster of `size` primaries with equal shares of the slots, in slot order.
    pub async fn start_cluster(size: usize, args: &[&str]) -> Vec<Self> {
        Self::start_cluster_on(&Vec::from_iter((0..size).map(|_| free_port())), args).await
    }

    pub async fn start_cluster_on(ports: &[u16], args: &[&str]) -> Vec<Self> {
        const SLOTS: usize = 16_384;
        let size = ports.len();
        let args = [args, &["--cluster-enabled", "yes"]].concat();
        let mut nodes: Vec<Self> = Vec::new();
        for (n, &port) in ports.iter().enumerate() {
            let node = Self::start_on(port, &args).await;
            let slots = n * SLOTS / size..(n + 1) * SLOTS / size;
            let slots: Vec<_> = slots.map(|slot| slot.to_string()).collect();
            let mut add_slots = vec!["CLUSTER", "ADDSLOTS"];
            add_slots.extend(slots.iter().map(String::as_str));
            node.query::<()>(&add_slots);
            for other in &nodes {
                node.query::<()>(&["CLUSTER", "MEET", "127.0.0.1", &other.port.to_string()]);
            }
            nodes.push(node);
        }
        let serves = |node: &Self| {
            let info: String = node.query(&["CLUSTER", "INFO"]);
            info.contains("cluster_state:ok")
        };
        eventually("the cluster forms", async || nodes.iter().all(serves)).await;
        nodes
    }

    /// A replica of this one, once it has caught up.
    pub async fn start_replica(&self) -> Self {
        self.query::<()>(&["CONFIG", "SET", "repl-diskless-sync-delay", "0"]);
        let replica = Self::start_with(&["--replicaof", "127.0.0.1", &self.port.to_string()]).await;
        let synced = async || {
            replica
                .query::<String>(&["INFO", "replication"])
                .contains("master_link_status:up")
        };
        eventually("the replica has caught up", synced).await;
        replica
    }

    /// A lone Sentinel that knows this one as `main`, and is quick to give it up.
    pub async fn start_sentinel(&self) -> Self {
        let config = self.dir.path().join("sentinel.conf");
        let settings = format!(
            "sentinel monitor main 127.0.0.1 {} 1\nsentinel down-after-milliseconds main 1000\n\
             sentinel failover-timeout main 3000\n",
            self.port
        );
        std::fs::write(&config, settings).unwrap();
        Self::start_with(&[config.to_str().unwrap(), "--sentinel"]).await
    }

    pub fn cluster_url(nodes: &[Self]) -> String {
        let addrs: Vec<_> = nodes.iter().map(Self::addr).collect();
        format!("redis+cluster://{}", addrs.join(","))
    }

    /// Starts it again, empty, on the same port. Kills it first if it still runs.
    pub async fn restart(&mut self) {
        self.process.respawn();
        self.wait_until_listening().await;
    }

    async fn wait_until_listening(&mut self) {
        let addr = self.addr();
        let listens = async |_: &_| TcpStream::connect(&addr).await.is_ok();
        self.process.wait_until("Redis listens", listens).await;
    }

    pub fn addr(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.addr())
    }

    /// Runs one command: `redis.query::<u64>(&["DBSIZE"])`.
    pub fn query<T: FromRedisValue>(&self, command: &[&str]) -> T {
        Self::query_at(&self.url(), command).unwrap()
    }

    /// Runs one command on a URL, which may hold a password or a database number.
    pub fn query_at<T: FromRedisValue>(url: &str, command: &[&str]) -> RedisResult<T> {
        let mut connection = redis::Client::open(url)?.get_connection()?;
        connection.set_read_timeout(Some(PATIENCE))?;
        redis::Cmd::new().arg(command).query(&mut connection)
    }

    /// Drops the keys that would have expired if Redis's own clock stood at `micros`, and counts them.
    pub fn expire_as_of(&self, micros: u64) -> usize {
        // Redis 6.2 has no PEXPIRETIME, so there the time left is read within one millisecond.
        let script = "
            local function now()
              local time = redis.call('TIME')
              return time[1] * 1000 + math.floor(time[2] / 1000)
            end
            local dropped = 0
            for _, key in ipairs(redis.call('KEYS', '*')) do
              local expiry = tonumber(redis.pcall('PEXPIRETIME', key))
              while not expiry do
                local before, left = now(), redis.call('PTTL', key)
                expiry = now() == before and before + left
              end
              if expiry * 1000 <= tonumber(ARGV[1]) then dropped = dropped + redis.call('DEL', key) end
            end
            return dropped";
        self.query(&["EVAL", script, "0", &micros.to_string()])
    }

    /// All but those by which the replicas find each other.
    pub fn keys(&self) -> Vec<Vec<u8>> {
        Self::keys_at(&self.url())
    }

    pub fn keys_at(url: &str) -> Vec<Vec<u8>> {
        let mut keys: Vec<Vec<u8>> = Self::query_at(url, &["KEYS", "*"]).unwrap();
        keys.retain(|key| !String::from_utf8_lossy(key).contains("fleet{"));
        keys
    }
}
