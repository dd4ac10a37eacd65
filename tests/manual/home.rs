//! The how-to for a broker at home. The test's own broker stands in for the service.

use crate::read;
use crate::support::Setup;
use crate::support::manual::{Shell, blocks};

/// Runs commands without root, on files in the broker's folder.
fn in_its_folder(shell: Shell) -> Shell {
    shell
        .replacing("sudo systemctl", ":")
        .replacing("sudo chown", ":")
        .replacing("sudo ", "")
        .replacing("/etc/caddis/", "")
        .replacing("/etc/caddis", "passwd")
        .replacing("/var/lib/caddis", "caddis-data")
        .replacing("/mnt/", "")
}

#[test]
fn a_broker_at_home_is_set_up_backed_up_and_restored() {
    let page = read("docs/how-to/home.md");
    let [making_users, using, backing_up, restoring] = Vec::from_iter(blocks(&page, "sh"))[..]
    else {
        panic!("the page has changed");
    };
    let config = String::from_iter(blocks(&page, "toml"))
        .replace("/var/lib/caddis", "caddis-data")
        .replace("0.0.0.0:1883", "127.0.0.1:0")
        .replace("0.0.0.0:8083", "127.0.0.1:0");
    let setup = Setup::new(&config);
    let passwords = in_its_folder(Shell::within(&setup.path("")))
        .replacing("passwd ops", "passwd ops --iterations 1 <<< secret")
        .run(making_users);
    let mut broker = setup.start();

    let shell = in_its_folder(Shell::against(&broker)).replacing("-u ops", "-u ops -P secret");
    shell.run(using);
    shell.run(backing_up);
    shell.run("caddis pub -u ops home/cellar/temp 12");
    broker.stop();
    shell.run(restoring);
    broker.restart();

    let password = passwords.lines().next().unwrap();
    let history = format!("caddis history 'home/#' -u homeassistant -P {password}");
    let history = Shell::against(&broker).run(&history);
    assert!(history.ends_with(",home/cellar/temp,11.5\n"), "{history}");
}
