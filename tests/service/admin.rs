//! Operating rategate: the admin API, the CLI and the console.

mod access;
mod adjustments;
mod api;
mod caller_rows;
mod callers;
mod console;
mod editing;
mod events;
mod fields;
mod files;
mod fleet;
mod history;
mod import;
mod paging;
mod roles;
mod terminal;
mod terms;
mod users;

use reqwest::Method;
use serde_json::Value;

use crate::support::{Builder, Output, Postgres, Rategate, Redis, http, rategate, run};

const TOKEN: &str = "the-token-of-the-tests";
/// Markup, SQL, and a terminal's escape sequence.
const NASTY: &str = "<img src=x onerror=alert(1)>');DROP TABLE rategate.rules;--\u{1b}[2J";

/// What `printf abc | sha256sum` prints.
const DIGEST_OF_ABC: &str =
    "sha256:ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

const SHOP: &str = "INSERT INTO rategate.rules (name, match, rate, period) VALUES
    ('orders', '{route=orders,key}', 5, '1 day'), ('orders-all', '{route=orders}', 1000, '1 day')";

fn with_admin() -> Builder {
    Rategate::builder().env("RATEGATE_ADMIN_TOKEN", TOKEN)
}

/// A service on Postgres and Redis.
struct Site {
    server: Rategate,
    settings: Builder,
    postgres: Postgres,
    redis: Redis,
}

impl Site {
    async fn start(settings: Builder) -> Self {
        let (postgres, redis) = tokio::join!(Postgres::start(), Redis::start());
        let settings = settings.postgres(&postgres).redis(&redis);
        Self {
            server: settings.start().await,
            settings,
            postgres,
            redis,
        }
    }

    async fn shop() -> Self {
        let site = Self::start(with_admin()).await;
        site.postgres.execute(SHOP).await;
        site.server.grpc.wait_for_rule("orders", "orders", 5).await;
        site
    }

    /// Runs a command line, split at spaces, against the admin API.
    async fn try_cli(&self, line: &str) -> Output {
        cli(&self.server, &line.split(' ').collect::<Vec<_>>()).await
    }

    /// The same, for one that must succeed. Gives its output with single spaces between columns.
    async fn cli(&self, line: &str) -> String {
        let output = self.try_cli(line).await;
        assert_eq!(output.code, 0, "{line}: {output:?}");
        unaligned(&output.stdout)
    }

    /// The rows of `rategate.callers`, one to a line.
    async fn callers(&self) -> String {
        let select = "SELECT concat_ws(' ', domain, entry, value, adds, expires_at AT TIME ZONE 'UTC') \
            FROM rategate.callers ORDER BY domain, entry, value";
        let mut connection = self.postgres.connect().await;
        let rows = sqlx::query_scalar::<_, String>(select).fetch_all(&mut connection);
        rows.await.unwrap().join("\n")
    }

    async fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.try_cli(&format!("{line} --json")).await.stdout).unwrap()
    }

    async fn api(&self, method: Method, path: &str, body: Value) -> (u16, Value) {
        let url = format!("http://{}/api/v1/{path}", self.server.admin_addr);
        let request = http()
            .build()
            .unwrap()
            .request(method, url)
            .bearer_auth(TOKEN);
        let response = request.json(&body).send().await.unwrap();
        let (status, body) = (response.status().as_u16(), response.text().await.unwrap());
        (status, serde_json::from_str(&body).unwrap_or(body.into()))
    }
}

async fn cli(server: &Rategate, args: &[&str]) -> Output {
    let mut command = rategate(args);
    command
        .env("RATEGATE_ADMIN_ADDR", &server.admin_addr)
        .env("RATEGATE_ADMIN_TOKEN", TOKEN)
        .env("USER", "on-call");
    run(command).await
}

/// Commits the connection's transaction as soon as another waits for a lock.
async fn commit_once_awaited(mut application: sqlx::PgConnection) {
    crate::support::eventually("an edit waits for the row", async || {
        let waiting = sqlx::raw_sql("SELECT FROM pg_locks WHERE NOT granted");
        !waiting
            .fetch_all(&mut application)
            .await
            .unwrap()
            .is_empty()
    })
    .await;
    sqlx::raw_sql("COMMIT")
        .execute(&mut application)
        .await
        .unwrap();
}

fn unaligned(text: &str) -> String {
    let lines = text
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ") + "\n");
    lines.collect()
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}
