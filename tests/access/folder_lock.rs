//! One writer for a data folder.

use std::fs::{self, File, TryLockError};
use std::path::Path;

use crate::fixtures::*;
use crate::support::*;

/// What another process can hold: on NFS only the file, and in an earlier release only the folder.
const LOCKS: [&str; 2] = ["caddis-data/lock", "caddis-data"];

fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    let names = entries.map(|entry| entry.file_name().into_string().unwrap());
    names.collect()
}

#[test]
fn a_broker_holds_both_locks_until_it_is_killed() {
    let mut broker = Broker::start();
    let files = LOCKS.map(|name| File::open(broker.path(name)).unwrap());
    for file in &files {
        assert!(matches!(file.try_lock(), Err(TryLockError::WouldBlock)));
    }
    broker.restart();
    broker.client("c").publish("t", "x", 1);
}

#[test]
fn either_lock_keeps_a_broker_out() {
    for name in LOCKS {
        let setup = Setup::new("");
        fs::create_dir(setup.path("caddis-data")).unwrap();
        let setup = setup.file("caddis-data/lock", "");
        let held = File::open(setup.path(name)).unwrap();
        held.lock().unwrap();
        assert_says(&setup.refusal(), &["caddis-data", "locked by another"]);
        assert_eq!(names(&setup.path("caddis-data")), ["lock"]);
        held.unlock().unwrap();
        setup.start().client("c").publish("t", "x", 1);
    }
}

#[test]
fn a_backup_takes_a_folder_with_only_a_lock_file_as_empty_and_adds_none_to_one_that_it_refuses() {
    let broker = Broker::start();
    let back_up = |name: &str| {
        let folder = broker.path(&format!("holds-{name}"));
        fs::create_dir(&folder).unwrap();
        fs::write(folder.join(name), "").unwrap();
        let mut backup = caddis();
        backup.args(["data", "backup", "--data-dir"]);
        let status = output(backup.args([&broker.data_dir(), &folder]), "").status;
        (status.success(), names(&folder))
    };
    assert!(back_up("lock").0);
    assert_eq!(back_up("notes"), (false, vec!["notes".to_owned()]));
}

#[test]
#[ignore = "needs unshare, and leave to make user namespaces"]
fn a_folder_that_has_no_lock_file_yet_is_served_from_a_full_disk() {
    const FILL: &str = r#"set -e
        mkdir caddis-data
        mount -t tmpfs -o size=32m none caddis-data
        cp "$ORIGINAL"/* caddis-data
        rm -f caddis-data/lock
        head -c 33M /dev/zero >caddis-data/hog || true
        exec "$@""#;
    let mut original = Broker::start();
    original.client("c").retain("t", "kept");
    original.stop();
    let broker = (Setup::new("").file("fill.sh", FILL))
        .env("ORIGINAL", original.data_dir().to_str().unwrap())
        .under("unshare --map-root-user --mount sh fill.sh")
        .start();
    let mut client = broker.client("c");
    client.subscribe("t", 0);
    client.expect(["kept"]);
}
