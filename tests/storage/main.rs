//! The data folder, as an operator of the real binary meets it.

#[path = "../support/mod.rs"]
mod support;

mod backup;
mod budgets;
mod damage;
mod erasure;
mod fixture;
mod fixture_users;
#[cfg(target_os = "linux")]
mod full_disk;
mod shortage;

use std::fs;
use std::path::Path;

use support::*;

/// Runs `caddis data`, and returns its exit status and all that it printed.
fn data(command: &str, folder: &Path, rest: &[&Path]) -> (i32, String) {
    let mut caddis = caddis();
    caddis.args(["data", command, "--data-dir"]).arg(folder);
    let output = caddis.args(rest).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), text)
}

/// A broker on a copy of a data folder.
fn broker_on(folder: &Path, config: &str) -> Broker {
    setup_on(folder, config).start()
}

fn setup_on(folder: &Path, config: &str) -> Setup {
    let setup = Setup::new(config).file("secret", outside::TOKEN_SECRET);
    let copy = setup.path("caddis-data");
    fs::create_dir(&copy).unwrap();
    for entry in folder.read_dir().unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), copy.join(entry.file_name())).unwrap();
    }
    setup
}

/// All that history holds of a topic.
fn history(broker: &Broker, topic: &str) -> Vec<Message> {
    const END: &[u8] = b"the end";
    let mut client = broker.client("historian");
    client.publish(topic, END, 1);
    client.subscribe(&format!("$replay/earliest/{topic}"), 0);
    let messages = std::iter::repeat_with(|| client.receive());
    messages.take_while(|it| it.payload != END).collect()
}

fn texts(messages: &[Message]) -> Vec<&str> {
    messages.iter().map(|it| it.text().trim_end()).collect()
}
