//! Brokers with a password file and an ACL.

use std::io::Write;
use std::process::Stdio;

use super::{Broker, Client, Connect, Setup, V5, caddis, durable};

pub const PASSWORD: &str = "sesame";
/// The `[auth]` table for [`Setup::users`]. The admin is `ops`.
pub const AUTH: &str = "[auth]\npassword_file = 'passwd'\nacl_file = 'acl'\nadmins = ['ops']\n";

impl Setup {
    /// Writes the files that [`AUTH`] names. Everyone may also use replies and markers.
    pub fn users(self, names: &[&str], acl: &str) -> Self {
        for name in names.iter().chain(&["ops"]) {
            let mut command = caddis();
            command.arg("passwd").arg(self.path("passwd"));
            command.args([name, "--iterations", "1"]);
            command.stdout(Stdio::null()).stderr(Stdio::null());
            let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
            writeln!(child.stdin.take().unwrap(), "{PASSWORD}").unwrap();
            assert!(child.wait().unwrap().success());
        }
        let for_all = "pattern readwrite reply/#\npattern readwrite $marker/#\n";
        self.file("acl", format!("{for_all}{acl}"))
    }
}

impl Broker {
    /// A durable MQTT 5 session whose client id is its user's name.
    #[track_caller]
    pub fn log_in(&self, user: &str) -> Client {
        self.connect(&Connect {
            user_name: Some(user),
            password: Some(PASSWORD.as_bytes()),
            ..durable(V5, user)
        })
    }
}
