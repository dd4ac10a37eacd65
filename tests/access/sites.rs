//! The same users with the same rights, by each way of logging in, alone and in a cluster.

use std::collections::HashMap;
use std::ops::Deref;

use serde_json::{Value, json};

use crate::fixtures::{PASSWORD, *};
use crate::nats::Nats;
use crate::support::outside::*;
use crate::support::*;

/// What the table's operations guard.
const SECRETS: [&str; 4] = ["t/+/secret", "$kv/#", "$services/#", "$rooms/#"];
pub const USERS: [&str; 6] = ["nobody", "reader", "writer", "both", "denied", "admin"];

/// Where all users but the admin come from. Only the files' users have an ACL file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    Files,
    Stored,
    Token,
    Service,
}

/// It stands for the broker that clients use.
pub struct Site {
    /// In a cluster, users are made on the first, and clients use the last.
    brokers: Vec<Broker>,
    source: Source,
    passwords: HashMap<&'static str, String>,
    _service: StandIn,
    _nats: Option<Nats>,
}

fn acl_file() -> String {
    let mut acl = "pattern readwrite reply/%c\npattern readwrite t/+/end\n".to_owned();
    let grants = [
        ("reader", "read"),
        ("writer", "write"),
        ("both", "readwrite"),
        ("denied", "readwrite"),
        ("denied", "deny"),
    ];
    for (user, access) in grants {
        acl += &format!("user {user}\n");
        acl.extend(SECRETS.map(|filter| format!("topic {access} {filter}\n")));
    }
    acl
}

/// The rules that say what the ACL file says.
fn rules_of(user: &str) -> Value {
    let verdicts: &[&str] = match user {
        "reader" => &["allow subscribe"],
        "writer" => &["allow publish"],
        "both" => &["allow all"],
        "denied" => &["deny all", "allow all"],
        _ => &[],
    };
    let mut lines = vec![
        "allow all reply/${clientid}".to_owned(),
        "allow all t/+/end".into(),
    ];
    for verdict in verdicts {
        lines.extend(SECRETS.map(|filter| format!("{verdict} {filter}")));
    }
    rules(&Vec::from_iter(lines.iter().map(String::as_str)))
}

impl Site {
    pub fn lone(source: Source) -> Self {
        Self::start(source, None)
    }

    /// Its NATS does not sync, which has no bearing on rights.
    pub fn cluster(source: Source) -> Self {
        let nats = Nats::configured("jetstream { store_dir: store }");
        Self::start(source, Some(nats.started()))
    }

    fn start(source: Source, nats: Option<Nats>) -> Self {
        let service = StandIn::start(|question| {
            let acl = rules_of(question["username"].as_str().unwrap());
            Behaviour::json(&json!({"result": "allow", "acl": acl}))
        });
        let auth = match source {
            Source::Files => "acl_file = 'acl'".to_owned(),
            Source::Stored => String::new(),
            Source::Token => "jwt.secret_file = 'secret'".to_owned(),
            Source::Service => format!("http = {{ url = '{}', timeout = '30s' }}", service.url()),
        };
        let in_file = if source == Source::Files {
            &USERS[..]
        } else {
            &["admin"]
        };
        let start = |more: String| {
            let config =
                format!("[auth]\npassword_file = 'passwd'\nadmins = ['admin']\n{auth}\n{more}");
            let setup = Setup::new(&config).file("passwd", passwords(in_file));
            let broker = setup
                .file("acl", acl_file())
                .file("secret", TOKEN_SECRET)
                .start();
            eventually("it serves", || {
                (broker.http().get("/healthz").status == 200).then_some(())
            });
            broker
        };
        let brokers = match &nats {
            None => vec![start("[storage]\nsync = '1s'".into())],
            Some(nats) => Vec::from(["a", "b"].map(|node| {
                let (servers, rest) = (nats.urls(), "replicas = 1\ntrust_sync = true");
                start(format!(
                    "[cluster]\nnode = '{node}'\nservers = {servers:?}\n{rest}"
                ))
            })),
        };
        let password = |user| match source {
            _ if user == "admin" => PASSWORD.into(),
            Source::Files | Source::Service => PASSWORD.into(),
            Source::Stored => store(&brokers[0], user),
            Source::Token => token_for(user, &rules_of(user)),
        };
        Self {
            passwords: USERS.map(|user| (user, password(user))).into(),
            brokers,
            source,
            _service: service,
            _nats: nats,
        }
    }

    pub fn login<'a>(&'a self, user: &'a str, client_id: &'a str) -> Connect<'a> {
        Connect {
            password: Some(self.passwords[user].as_bytes()),
            ..login(user, client_id)
        }
    }

    pub fn durable_login<'a>(&'a self, user: &'a str, client_id: &'a str) -> Connect<'a> {
        Connect {
            password: Some(self.passwords[user].as_bytes()),
            ..durable_login(user, client_id)
        }
    }

    pub fn http_as(&self, user: &str) -> Http {
        let password = &self.passwords[user];
        match self.source == Source::Token && user != "admin" {
            true => (self.http()).header("Authorization", &format!("Bearer {password}")),
            false => self.http().login(user, password),
        }
    }
}

/// Makes a user who has the first half of its rules, and a role for the rest. Returns its password.
fn store(broker: &Broker, user: &str) -> String {
    let (admin, all) = (broker.http().login("admin", PASSWORD), rules_of(user));
    let all = all.as_array().unwrap();
    let (own, of_role) = all.split_at(all.len().div_ceil(2));
    admin.request("role/set", json!({"name": user, "acl": of_role}));
    let fields = json!({"name": user, "generatePassword": true, "acl": own, "roles": [user]});
    admin.request("user/set", fields)["password"]
        .as_str()
        .unwrap()
        .into()
}

impl Deref for Site {
    type Target = Broker;

    fn deref(&self) -> &Broker {
        self.brokers.last().unwrap()
    }
}
