//! A user's actions on a page, and waits for its contents.

use std::thread;

use r_harness::wait_until;
use serde_json::{Value, json};

use super::webdriver::Session;

// WebDriver's code points for keys.
pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";
pub const ESCAPE: &str = "\u{e00c}";
pub const ARROW_DOWN: &str = "\u{e015}";

/// Returns the first visible match of a selector that contains a text.
const FIND_SCRIPT: &str = "const [selector, text] = arguments;
    return [...document.querySelectorAll(selector)]
        .find((element) => element.checkVisibility() && element.textContent.includes(text));";

pub struct Browser(Session);

impl Browser {
    pub fn start() -> Self {
        let browser = Self(Session::start());
        browser.set_viewport(1280, 900);
        browser
    }

    pub fn open_url(&self, url: &str) {
        self.0.send_command("url", json!({"url": url})).unwrap();
    }

    pub fn reload_page(&self) {
        self.0.send_command("refresh", json!({})).unwrap();
    }

    pub fn set_viewport(&self, width: u32, height: u32) {
        let metrics =
            json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.0
            .call_devtools("Emulation.setDeviceMetricsOverride", metrics);
    }

    /// Sets the system's colour scheme to `light` or `dark`.
    pub fn set_color_scheme(&self, scheme: &str) {
        let media = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        self.0.call_devtools("Emulation.setEmulatedMedia", media);
    }

    /// Returns the value of a JavaScript expression.
    #[track_caller]
    pub fn evaluate(&self, expression: &str) -> Value {
        let command = json!({"script": format!("return {expression}"), "args": []});
        self.0.send_command("execute/sync", command).unwrap()
    }

    /// Waits until a JavaScript expression is true.
    #[track_caller]
    pub fn wait_until_true(&self, expression: &str) {
        wait_until(expression, || self.evaluate(expression) == true);
    }

    /// Waits until a visible match of `selector` contains `text`.
    #[track_caller]
    pub fn wait_for_text(&self, selector: &str, text: &str) {
        wait_until(&format!("`{text}` in `{selector}`"), || {
            self.find_element_id(selector, text).is_some()
        });
    }

    /// Clicks the first visible match of `selector` that contains `text`, once there is one.
    #[track_caller]
    pub fn click(&self, selector: &str, text: &str) {
        wait_until(&format!("a click on `{text}` in `{selector}`"), || {
            self.find_element_id(selector, text).is_some_and(|id| {
                let path = format!("element/{id}/click");
                self.0.send_command(&path, json!({})).is_ok()
            })
        });
    }

    /// Presses the key of each character in `keys`.
    pub fn press_keys(&self, keys: &str) {
        let actions: Vec<_> = keys
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key})))
            .collect();
        let command = json!({"actions": [{"type": "key", "id": "keyboard", "actions": actions}]});
        self.0.send_command("actions", command).unwrap();
    }

    /// Asserts that the browser has logged no warning or error, which includes uncaught
    /// exceptions, failed requests and violations of the content security policy.
    #[track_caller]
    pub fn assert_log_is_empty(&self) {
        assert_eq!(self.take_log(), [] as [String; 0]);
    }

    /// Returns the warnings and errors since the previous call.
    pub fn take_log(&self) -> Vec<String> {
        let entries = self.0.send_command("se/log", json!({"type": "browser"}));
        let entries: Vec<Value> = serde_json::from_value(entries.unwrap()).unwrap();
        entries
            .iter()
            .map(|entry| entry["message"].to_string())
            .collect()
    }

    fn find_element_id(&self, selector: &str, text: &str) -> Option<String> {
        let command = json!({"script": FIND_SCRIPT, "args": [selector, text]});
        let reference = self.0.send_command("execute/sync", command).ok()?;
        Some(reference.as_object()?.values().next()?.as_str()?.to_owned())
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let command = json!({"script": "return document.body.innerText", "args": []});
        if thread::panicking()
            && let Ok(text) = self.0.send_command("execute/sync", command)
        {
            eprintln!("--- text of the page\n{text}");
        }
    }
}
