//! Scripts, through the real binary.

#![cfg(feature = "scripts")]

#[path = "../support/mod.rs"]
mod support;

mod concurrency;
mod differential;
mod examples;
mod redis;
mod running;
mod stored;

use serde_json::{Value, json};
use support::Client;

/// The `script/*` ops, as a test uses them.
trait Scripting {
    /// Returns the sha.
    fn load(&mut self, source: &str) -> Value;
    /// Loads and runs a script, and returns the whole reply.
    fn try_eval(&mut self, source: &str, keys: &[&str], args: &[&str]) -> Value;

    /// Returns the result of a script that must succeed.
    #[track_caller]
    fn eval(&mut self, source: &str, keys: &[&str]) -> Value {
        let mut reply = self.try_eval(source, keys, &[]);
        assert_eq!(reply["ok"], true, "{source}: {reply}");
        reply["result"].take()
    }
}

impl Scripting for Client {
    #[track_caller]
    fn load(&mut self, source: &str) -> Value {
        let mut reply = self.request("script/load", json!({ "source": source }));
        assert_eq!(reply["ok"], true, "{source}: {reply}");
        reply["sha"].take()
    }

    #[track_caller]
    fn try_eval(&mut self, source: &str, keys: &[&str], args: &[&str]) -> Value {
        let fields = json!({ "sha": self.load(source), "keys": keys, "args": args });
        self.request("script/run", fields)
    }
}

#[track_caller]
fn assert_error(reply: &Value, code: &str, part: &str) {
    assert_eq!(reply["error"]["code"], code, "{reply}");
    let message = reply["error"]["message"].as_str().unwrap();
    assert!(message.contains(part), "{reply}");
}
