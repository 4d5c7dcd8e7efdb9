//! A WebDriver session in headless Chromium. `chromium` and `chromedriver` must be on `PATH`.
//!
//! It sends the JSON commands itself: `fantoccini` and `thirtyfour` each enable features of crates
//! that the programs under test use too, such as `serde_json`'s `preserve_order`.

use std::env;
use std::process::Command;

use anyhow::{Result, ensure};
use http_body_util::BodyExt;
use hyper::{Method, Request};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use r_harness::{Process, WAIT_TIMEOUT};
use serde_json::{Value, json};
use tempfile::TempDir;

const CHROMIUM_FLAGS: [&str; 7] = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
];

/// Dropping it quits the browser.
pub struct Session {
    url: String,
    _driver: Process,
    _profile_directory: TempDir,
}

impl Session {
    pub fn start() -> Self {
        let chromium_path = env::split_paths(&env::var_os("PATH").unwrap())
            .map(|directory| directory.join("chromium"))
            .find(|path| path.exists())
            .expect("chromium is not on PATH");
        let mut flags = CHROMIUM_FLAGS.to_vec();
        if rustix::process::geteuid().is_root() {
            flags.push("--no-sandbox");
        }

        let profile_directory = TempDir::new().unwrap();
        let mut driver = Process::spawn(
            Command::new("chromedriver")
                .arg("--port=0")
                .env("TMPDIR", profile_directory.path()),
        );
        let port = driver.wait_for_log("started successfully on port ");
        let sessions_url = format!("http://127.0.0.1:{}/session", port.trim_end_matches('.'));

        let capabilities = json!({"capabilities": {"alwaysMatch": {
            "goog:chromeOptions": {"binary": chromium_path, "args": flags},
            "goog:loggingPrefs": {"browser": "WARNING"},
        }}});
        let session = send_request(Method::POST, &sessions_url, &capabilities).unwrap();
        Self {
            url: format!("{sessions_url}/{}", session["sessionId"].as_str().unwrap()),
            _driver: driver,
            _profile_directory: profile_directory,
        }
    }

    /// Posts a command to `path` under the session's URL, and returns its value.
    pub fn send_command(&self, path: &str, parameters: Value) -> Result<Value> {
        send_request(Method::POST, &format!("{}/{path}", self.url), &parameters)
    }

    /// Calls a method of the Chrome DevTools Protocol.
    pub fn call_devtools(&self, method: &str, parameters: Value) -> Value {
        let command = json!({"cmd": method, "params": parameters});
        self.send_command("goog/cdp/execute", command).unwrap()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let _ = send_request(Method::DELETE, &self.url, &json!({}));
    }
}

fn send_request(method: Method, url: &str, body: &Value) -> Result<Value> {
    let request = Request::builder()
        .method(method)
        .uri(url)
        .body(body.to_string())?;
    let exchange = async {
        let client = Client::builder(TokioExecutor::new()).build_http();
        let response = client.request(request).await?;
        let status = response.status();
        let bytes = response.into_body().collect().await?.to_bytes();
        let value = serde_json::from_slice::<Value>(&bytes)?["value"].take();
        ensure!(status.is_success(), "{url}: {}", value["message"]);
        Ok(value)
    };

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async { tokio::time::timeout(2 * WAIT_TIMEOUT, exchange).await? })
}
