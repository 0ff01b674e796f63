//! `rategate replay` on one core, with the shipped rules.

use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use jiff::Timestamp;
use tempfile::NamedTempFile;

use crate::lab::Lab;
use crate::support::{repo_path, without_settings};
use crate::table::{Target, median};
use crate::usage;

const AGENT: &str = "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0";

#[derive(Clone, Copy, Debug)]
enum Format {
    Envoy,
    Nginx,
    Json,
}

pub async fn replay(lab: &Lab) -> Result<()> {
    let lines = lab.size(2_000_000);
    println!("\n## Replay of {lines} lines\n");
    for (format, is_gzipped) in [
        (Format::Envoy, false),
        (Format::Nginx, false),
        (Format::Json, false),
        (Format::Nginx, true),
    ] {
        let log = NamedTempFile::new()?;
        match is_gzipped {
            true => write_log(GzEncoder::new(&log, Compression::fast()), format, lines)?,
            false => write_log(&log, format, lines)?,
        }
        let (mut rates, mut peaks) = (Vec::new(), Vec::new());
        for _ in 0..lab.options.rounds {
            let (took, peak) = run(lab, log.path()).await?;
            rates.push(f64::from(lines) / took.as_secs_f64());
            peaks.push(peak);
        }
        let name = format!("{format:?}{}", if is_gzipped { ", gzipped" } else { "" });
        Target::AtLeast(500_000.0).report(&format!("{name}: lines a second"), median(rates));
        Target::None.report(&format!("{name}: peak MB"), median(peaks));
    }
    Ok(())
}

/// How long it took, and its peak megabytes.
async fn run(lab: &Lab, log: &Path) -> Result<(Duration, f64)> {
    let mut command = without_settings(&lab.options.binary[0]);
    command
        .arg("replay")
        .arg(log)
        .arg("--rules")
        .arg(repo_path("deploy/envoy/rules.yaml"));
    command.stdout(Stdio::null()).stderr(Stdio::null());
    let (start, mut peak) = (Instant::now(), 0.0);
    let mut child = lab.cores.on_server(async { command.spawn() }).await??;
    loop {
        peak = usage::peak_megabytes(child.id()).unwrap_or(peak);
        if let Some(status) = child.try_wait()? {
            ensure!(status.success(), "replay failed: {status}");
            return Ok((start.elapsed(), peak));
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// 2,000 requests a second from 65,536 addresses, some far busier than others. Each line is up to
/// half a second out of order.
fn write_log(to: impl Write, format: Format, lines: u32) -> Result<()> {
    let (mut to, mut random) = (BufWriter::new(to), fastrand::Rng::with_seed(1));
    for n in 0..lines {
        let time =
            Timestamp::from_millisecond(1_800_000_000_000 + i64::from(n / 2) - random.i64(0..500))?;
        let client = (random.f64().powi(4) * 65_536.0) as u32;
        let address = format!("10.0.{}.{}", client / 256, client % 256);
        let path = match n % 20 {
            0 => "/login".to_owned(),
            1..10 => format!("/api/orders/{n}?page=2"),
            _ => format!("/products/{n}"),
        };
        match format {
            Format::Envoy => writeln!(
                to,
                r#"[{time:.3}] "GET {path} HTTP/1.1" 200 - 0 512 12 11 "{address}" "{AGENT}" "{n:036}" "shop.example" "10.1.0.1:8000""#
            ),
            Format::Nginx => writeln!(
                to,
                r#"{address} - - [{}] "GET {path} HTTP/1.1" 200 512 "-" "{AGENT}""#,
                time.strftime("%d/%b/%Y:%H:%M:%S +0000")
            ),
            Format::Json => writeln!(
                to,
                r#"{{"device":null,"method":"GET","path":"{path}","remote_address":"{address}","route":"site","status":200,"time":"{time:.3}","upstream_host":"10.1.0.1:8000","user":"u{client}"}}"#
            ),
        }?;
    }
    Ok(to.flush()?)
}
