//! What the admin side costs decisions, and how it copes with many rules.

use std::fs;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use reqwest::Method;
use serde_json::json;
use tempfile::NamedTempFile;

use super::cases::usual_load;
use super::rules::LARGE;
use crate::lab::{Case, Lab};
use crate::launch::ADMIN_TOKEN;
use crate::support::{Postgres, http, run, without_settings};
use crate::table::{RATE, SERVER_CPU, Target, median};

pub async fn bookkeeping(lab: &Lab) -> Result<()> {
    let cases = [
        Case::new(
            "Admin port closed",
            &lab.on_redis(lab.without_admin()).await?,
            usual_load(lab),
        ),
        Case::new(
            "With top callers",
            &lab.on_redis(lab.settings()).await?,
            usual_load(lab),
        ),
    ];
    let rows = lab.compare("Bookkeeping", &cases).await?;
    rows[1].versus(&rows[0], RATE, Target::AtLeast(0.97));
    rows[1].versus(&rows[0], SERVER_CPU, Target::None);
    Ok(())
}

/// Postgres and the CLI share the load's core.
pub async fn many_rules(lab: &Lab) -> Result<()> {
    println!("\n## 100,000 rules in Postgres\n");
    let (postgres, file) = (
        Postgres::start_with(&["shared_buffers=128MB"]).await,
        NamedTempFile::new()?,
    );
    let server = lab.on_redis(lab.settings().postgres(&postgres)).await?;
    let admin_addr = &server.rategate.as_ref().context("not rategate")?.admin_addr;
    let yaml = format!("rules:\n{}", LARGE[0].yaml(lab));
    for (what, yaml) in [
        ("new rules", &yaml),
        ("no change", &yaml),
        ("every rule changed", &yaml.replace("1d", "2d")),
    ] {
        fs::write(&file, yaml)?;
        let path = file.path().to_string_lossy();
        let seconds = time_command(lab, admin_addr, &["rules", "apply", &path]).await?;
        Target::AtMost(5.0).report(&format!("Seconds to apply, {what}"), Some(seconds));
    }

    let client = http().build()?;
    for (method, path, body) in [
        (Method::GET, "rules?offset=50000", json!(null)),
        (Method::GET, "rules?search=T999", json!(null)),
        (Method::GET, "history", json!(null)),
        (Method::GET, "status", json!(null)),
        (
            Method::POST,
            "explain",
            json!({"entries": ["tenant=t5", "user=ann"]}),
        ),
        (
            Method::POST,
            "preview",
            json!({"name": "new", "match": ["user"], "rate": 1}),
        ),
    ] {
        let mut millis = Vec::new();
        for _ in 0..lab.options.rounds {
            let request =
                client.request(method.clone(), format!("http://{admin_addr}/api/v1/{path}"));
            let start = Instant::now();
            request
                .bearer_auth(ADMIN_TOKEN)
                .json(&body)
                .send()
                .await?
                .error_for_status()?
                .bytes()
                .await?;
            millis.push(start.elapsed().as_secs_f64() * 1e3);
        }
        Target::AtMost(200.0).report(&format!("Milliseconds for {path}"), median(millis));
    }
    Ok(())
}

pub async fn many_callers(lab: &Lab) -> Result<()> {
    println!("\n## 100,000 callers in Postgres\n");
    let postgres = Postgres::start_with(&["shared_buffers=128MB"]).await;
    let server = lab.on_redis(lab.settings().postgres(&postgres)).await?;
    let admin_addr = &server.rategate.as_ref().context("not rategate")?.admin_addr;
    let file = NamedTempFile::new()?;
    let path = file.path().to_string_lossy();
    let import = ["callers", "import", &path];
    for (what, plan, args) in [
        ("import, new callers", "free", &import[..]),
        ("import, no change", "free", &import),
        ("import, every caller changed", "pro", &import),
        ("export", "pro", &["callers", "export"]),
        ("search", "pro", &["callers", "list", "customer=42"]),
    ] {
        // Real keys are in no order, which makes more work for the table's index.
        let key = |n: u32| blake3::hash(&n.to_le_bytes()).to_hex();
        let rows = (0..lab.size(100_000)).map(|n| format!("k_{},{n},{plan}\n", &key(n)[..32]));
        fs::write(
            &file,
            format!("key,customer,plan\n{}", String::from_iter(rows)),
        )?;
        let seconds = time_command(lab, admin_addr, args).await?;
        Target::AtMost(5.0).report(&format!("Seconds to {what}"), Some(seconds));
    }
    Ok(())
}

async fn time_command(lab: &Lab, admin_addr: &str, args: &[&str]) -> Result<f64> {
    let mut command = without_settings(&lab.options.binary[0]);
    command
        .args(args)
        .args(["--admin-addr", admin_addr, "--admin-token", ADMIN_TOKEN]);
    let (start, output) = (Instant::now(), run(command).await);
    ensure!(output.code == 0, "{}", output.stderr);
    Ok(start.elapsed().as_secs_f64())
}
