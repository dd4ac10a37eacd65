//! `caddis passwd`.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;
use std::thread;

use crate::fixtures::{PASSWORD, *};
use crate::support::*;

fn passwd(file: &Path, arguments: &[&str]) -> Command {
    let mut command = caddis();
    command.arg("passwd").arg(file).args(arguments);
    command
}

fn set(file: &Path, user: &str, input: &str) {
    succeed(&mut passwd(file, &[user, "--iterations", "2"]), input);
}

fn mode(file: &Path) -> u32 {
    fs::metadata(file).unwrap().permissions().mode() & 0o777
}

#[test]
fn a_new_file_is_private_and_its_entries_are_strong() {
    let setup = Setup::new("[auth]\npassword_file = 'passwd'");
    let file = setup.path("passwd");
    succeed(&mut passwd(&file, &["ann"]), "\u{FEFF} pä ss \r\n");
    set(&file, "b o b", "no newline");
    assert_eq!(mode(&file), 0o600);
    assert_says(&fs::read_to_string(&file).unwrap(), &["ann:$7$220000$"]);

    let broker = setup.start();
    assert!(try_login(broker.address("mqtt"), "ann", " pä ss ").is_ok());
    assert!(try_login(broker.address("mqtt"), "b o b", "no newline").is_ok());
}

#[test]
fn an_edit_keeps_the_other_lines_the_mode_and_the_symlink() {
    let folder = tempfile::tempdir().unwrap();
    let (file, link) = (folder.path().join("real"), folder.path().join("link"));
    let others = b"# caf\xE9\r\n#ann:old\r\nanna:x\r\nbob:y";
    fs::write(&file, [b"ann:old\r\n ann:older\r", &others[..]].concat()).unwrap();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o640)).unwrap();
    symlink(&file, &link).unwrap();

    set(&link, "ann", "new");
    let edited = fs::read(&file).unwrap();
    assert!(edited.starts_with(b"ann:$7$2$") && edited.ends_with(&[b"==\n", &others[..]].concat()));
    set(&link, "eve", "new");
    for user in ["ann", "eve"] {
        succeed(&mut passwd(&link, &[user, "--delete"]), "");
    }
    assert_eq!(fs::read(&file).unwrap(), [others, &b"\n"[..]].concat());
    assert_eq!((mode(&file), link.is_symlink()), (0o640, true));
}

#[test]
fn runs_at_the_same_time_lose_no_entry() {
    let folder = tempfile::tempdir().unwrap();
    let file = &folder.path().join("passwd");
    thread::scope(|scope| {
        for user in 0..12 {
            scope.spawn(move || set(file, &format!("u{user}"), "x"));
        }
    });
    assert_eq!(fs::read_to_string(file).unwrap().lines().count(), 12);
}

#[test]
fn bad_input_changes_nothing() {
    let setup = guarded("", &["ann"], "user ann\n");
    let file = setup.path("passwd");
    for user in ["", "a:b", "a\nb", "#a", " a"] {
        fail(&mut passwd(&file, &[user]), "x", 2);
    }
    assert_says(&fail(&mut passwd(&file, &["bob"]), "\n", 1), &["empty"]);
    assert_says(
        &fail(&mut passwd(&file, &["bob", "-D"]), "", 1),
        &["no user"],
    );
    let wrong_file = &mut passwd(&setup.path("acl"), &["bob", "--iterations", "1"]);
    assert_says(&fail(wrong_file, "x", 1), &["acl", "user:hash"]);
    assert_eq!(fs::read_to_string(file).unwrap(), passwords(&["ann"]));
}

#[test]
fn stray_lines_let_nobody_in_and_keep_nobody_out() {
    let text = format!(
        "hunter2\nbob:\n:x\n{}:her laptop\n",
        entry("ann", PASSWORD).trim()
    );
    let setup = guarded("", &[], "").file("passwd", &text);
    set(&setup.path("passwd"), "cat", PASSWORD);
    assert!(
        fs::read_to_string(setup.path("passwd"))
            .unwrap()
            .starts_with(&text)
    );
    let broker = setup.start();
    for (user, password, is_admitted) in [
        ("ann", PASSWORD, true),
        ("cat", PASSWORD, true),
        ("bob", "", false),
        ("hunter2", "", false),
    ] {
        let outcome = try_login(broker.address("mqtt"), user, password);
        assert_eq!(outcome.is_ok(), is_admitted, "{user}");
    }
    let warning = broker.wait_for_log(&["not user:hash", "count=3", "first=1"]);
    assert!(!warning.contains("hunter2"));
}

#[test]
#[ignore = "needs root, to mount"]
fn a_file_that_is_bind_mounted_alone_is_changed_in_place() {
    for folder_mode in ["rw", "ro"] {
        let setup = Setup::new("").file("outside", passwords(&["ann", "bob"]));
        let script = format!(
            "mkdir etc && touch etc/passwd && mount --bind -o {folder_mode} etc etc && \
             mount --bind outside etc/passwd && \"$0\" passwd etc/passwd ann --delete"
        );
        let mut command = Command::new("unshare");
        command
            .args(["--mount", "sh", "-c", &script])
            .arg(caddis().get_program());
        succeed(command.current_dir(folder_of(&setup)), "");
        assert_eq!(
            fs::read_to_string(setup.path("outside")).unwrap(),
            passwords(&["bob"])
        );
        assert_eq!(fs::read_dir(setup.path("etc")).unwrap().count(), 1);
    }
}
