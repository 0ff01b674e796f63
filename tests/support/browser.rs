//! Headless Chromium, driven over WebDriver.

use std::os::unix::process::CommandExt;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, geteuid};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Process, eventually, free_port, get, http, tool};

pub struct Browser {
    driver: Process,
    session: String,
    _profile: TempDir,
}

impl Browser {
    pub async fn start() -> Self {
        let (port, profile) = (free_port(), TempDir::new().unwrap());
        let mut command = tool("chromedriver");
        command
            .arg(format!("--port={port}"))
            .env("TMPDIR", profile.path())
            .process_group(0);
        let mut driver = Process::spawn(command);
        let url = format!("http://127.0.0.1:{port}");
        let listens = async |_: &_| get(&format!("{url}/status")).await.is_ok();
        driver.wait_until("chromedriver listens", listens).await;

        let mut args = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--disable-dev-shm-usage",
            "--window-size=1200,900",
        ];
        // Chromium refuses to run as root otherwise.
        args.extend(geteuid().is_root().then_some("--no-sandbox"));
        let options = json!({"goog:chromeOptions": {"args": args}, "goog:loggingPrefs": {"browser": "SEVERE"}});
        let mut browser = Self {
            driver,
            session: format!("{url}/session"),
            _profile: profile,
        };
        let session = browser
            .must("", json!({"capabilities": {"alwaysMatch": options}}))
            .await;
        browser.session += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    async fn command(&self, path: &str, body: Value) -> Result<Value, Value> {
        let request = http()
            .build()
            .unwrap()
            .post(format!("{}{path}", self.session));
        let response = request.json(&body).send().await.unwrap();
        let succeeded = response.status().is_success();
        let value = response.json::<Value>().await.unwrap()["value"].take();
        if succeeded { Ok(value) } else { Err(value) }
    }

    async fn must(&self, path: &str, body: Value) -> Value {
        self.command(path, body).await.unwrap()
    }

    pub async fn open(&self, url: &str) {
        self.must("/url", json!({"url": url})).await;
    }

    pub async fn evaluate(&self, expression: &str) -> Value {
        self.must(
            "/execute/sync",
            json!({"script": format!("return {expression}"), "args": []}),
        )
        .await
    }

    /// Waits for the element, and tries again if the page has redrawn it meanwhile.
    async fn act(&self, xpath: &str, action: &str, body: Value) {
        eventually(&format!("{xpath} takes {action}"), async || {
            let Ok(found) = self
                .command("/element", json!({"using": "xpath", "value": xpath}))
                .await
            else {
                return false;
            };
            let id = found
                .as_object()
                .unwrap()
                .values()
                .next()
                .unwrap()
                .as_str()
                .unwrap();
            self.command(&format!("/element/{id}/{action}"), body.clone())
                .await
                .is_ok()
        })
        .await;
    }

    /// The first link, button or option that is called `name` and that no dialog covers.
    pub async fn click(&self, name: &str) {
        let named = format!(
            "(self::a or self::button or self::option) and (normalize-space()='{name}' or @aria-label='{name}')"
        );
        let on_top = "not(//dialog) or ancestor::dialog[not(following::dialog)]";
        self.act(&format!("//*[{named}][{on_top}]"), "click", json!({}))
            .await;
    }

    /// Replaces the text of the field of this `name`. `\u{E007}` is the Enter key.
    pub async fn type_in(&self, name: &str, text: &str) {
        let field = format!("(//*[@name='{name}' or @type='{name}'])[last()]");
        self.act(&field, "clear", json!({})).await;
        self.act(&field, "value", json!({"text": text})).await;
    }

    pub async fn text(&self) -> String {
        self.evaluate("document.body.innerText")
            .await
            .as_str()
            .unwrap()
            .to_owned()
    }

    pub async fn wait_for(&self, text: &str) {
        let start = std::time::Instant::now();
        eventually(text, async || {
            let page = self.text().await;
            assert!(
                start.elapsed() < super::PATIENCE / 2,
                "no {text:?} in:\n{page}"
            );
            page.contains(text)
        })
        .await;
    }

    /// Uncaught exceptions, and whatever the content security policy has blocked.
    pub async fn assert_no_script_errors(&self) {
        let log = self.must("/se/log", json!({"type": "browser"})).await;
        assert!(
            log.as_array()
                .unwrap()
                .iter()
                .all(|entry| entry["source"] == "network"),
            "{log}"
        );
    }

    pub async fn resize(&self, width: u32, height: u32) {
        let size =
            json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.must(
            "/goog/cdp/execute",
            json!({"cmd": "Emulation.setDeviceMetricsOverride", "params": size}),
        )
        .await;
    }

    pub async fn screenshot(&self, path: &Path) {
        let shot = self
            .must(
                "/goog/cdp/execute",
                json!({"cmd": "Page.captureScreenshot", "params": {}}),
            )
            .await;
        std::fs::write(
            path,
            BASE64_STANDARD
                .decode(shot["data"].as_str().unwrap())
                .unwrap(),
        )
        .unwrap();
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Chromium's processes are in the driver's group.
        let _ = killpg(
            Pid::from_raw(self.driver.pid().cast_signed()),
            Signal::SIGKILL,
        );
    }
}
