//! What the broker tells systemd.

use std::os::unix::net::UnixDatagram;

use crate::support::*;

fn next_notice(socket: &UnixDatagram) -> String {
    let mut notice = [0; 64];
    let len = socket.recv(&mut notice).unwrap();
    String::from_utf8(notice[..len].to_vec()).unwrap()
}

#[test]
fn systemd_is_told_when_the_broker_serves_and_when_it_stops() {
    let setup = Setup::new("");
    let path = setup.path("notify");
    let systemd = UnixDatagram::bind(&path).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut broker = setup.env("NOTIFY_SOCKET", path.to_str().unwrap()).start();
    assert_eq!(next_notice(&systemd), "READY=1\n");
    broker.client("first").ping();
    broker.stop();
    assert_eq!(next_notice(&systemd), "STOPPING=1\n");
}
