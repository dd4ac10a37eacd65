//! Mosquitto's `connection` blocks, as `[[bridge]]` tables.

use std::collections::HashSet;
use std::fs;
use std::net::Ipv6Addr;

use super::directives::{Directive, Directives, Scope};
use super::toml::{self, Document};
use crate::config::{BridgeRule, FileError, SecretUrl};
use crate::mqtt::QoS;

const DEFAULT_KEEPALIVE: u16 = 60;
const SHORTEST_KEEPALIVE: u16 = 5;
/// The length to which a name is cut, which leaves room to tell it from another.
const MAX_NAME_CHARS: usize = 60;
/// Where systems keep the CAs that a bridge with no `tls.ca` trusts.
const SYSTEM_CA_FOLDERS: [&str; 2] = ["/etc/ssl/certs", "/etc/pki/tls/certs"];

/// Directives with the values that say what a bridge of Caddis does anyway.
const AS_IT_IS: [(&str, &str); 9] = [
    ("bridge_insecure", "false"),
    ("bridge_require_ocsp", "false"),
    ("cleansession", "false"),
    ("local_cleansession", "false"),
    ("notifications_local_only", "true"),
    ("round_robin", "false"),
    ("start_type", "automatic"),
    ("try_private", "true"),
    ("try_private", "false"),
];

/// A key of a `[[bridge]]`, and its value as TOML.
type Setting = (&'static str, String);

pub fn write(directives: &Directives, out: &mut Document) -> Result<(), FileError> {
    let mut names = HashSet::new();
    for head in directives.all().every("connection") {
        let scope = directives.of_bridge(head.bridge);
        let rules = rules(&scope)?;
        if let Some(obstacle) = obstacle(&scope, &rules)? {
            let why = format!("the bridge is left out, because {obstacle}");
            (scope.0.iter())
                .filter(|it| it.is_for_bridge())
                .for_each(|it| it.drop_because(&why));
            continue;
        }
        let name = head.raw_value.split_whitespace().next();
        let name = name.ok_or_else(|| head.invalid("a name"))?;
        let tls = tls(&scope)?;
        let mut settings = vec![
            ("name", toml::string(&unique_name(head, name, &mut names))),
            ("url", urls(head, &scope, tls.is_some())?),
        ];
        settings.extend(login(&scope, name));
        settings.extend(tls.into_iter().flatten());
        settings.extend(session(&scope)?);

        head.carry();
        out.table("[[bridge]]");
        settings.iter().for_each(|(key, value)| out.set(key, value));
        for (key, is_out) in [("out", true), ("in", false)] {
            let of_direction = rules.iter().filter(|rule| rule.is_out == is_out);
            out.list(key, of_direction.map(TopicRule::carry));
        }
    }
    Ok(())
}

/// Why a bridge cannot be carried over, if it would be less safe or would do nothing.
fn obstacle(scope: &Scope, rules: &[TopicRule]) -> Result<Option<&'static str>, FileError> {
    let has_own_folder = scope.path("bridge_capath")?.is_some_and(|folder| {
        !(SYSTEM_CA_FOLDERS.iter()).any(|system| folder.as_os_str() == *system)
    });
    Ok(
        if scope.first_of(&["bridge_psk", "bridge_identity"]).is_some() {
            Some("Caddis has no pre-shared keys")
        } else if scope.is_on("bridge_require_ocsp")? {
            Some("Caddis does not check OCSP")
        } else if has_own_folder
            && scope.get("bridge_cafile").is_none()
            && !scope.is_on("bridge_tls_use_os_certs")?
        {
            Some("it needs a bridge_cafile: join the files of bridge_capath into one")
        } else {
            rules
                .is_empty()
                .then_some("it has no topic that carries over")
        },
    )
}

fn unique_name(head: &Directive, name: &str, taken: &mut HashSet<String>) -> String {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let letters = name.chars().map(|c| if is_allowed(c) { c } else { '-' });
    let stem = String::from_iter(letters.take(MAX_NAME_CHARS));
    let (mut unique, mut count) = (stem.clone(), 1);
    while !taken.insert(unique.clone()) {
        count += 1;
        unique = format!("{stem}-{count}");
    }
    if unique != name {
        head.remark(format!("its name is now {unique:?}"));
    }
    unique
}

fn urls(head: &Directive, scope: &Scope, is_tls: bool) -> Result<String, FileError> {
    let line = scope
        .last_of(&["address", "addresses"])
        .filter(|it| !it.value.is_empty());
    let line = line.ok_or_else(|| head.error("needs an address"))?;
    line.carry();
    let scheme = if is_tls { "mqtts" } else { "mqtt" };
    let url = |address: &str| {
        // Mosquitto's port is 1883 with TLS too, and follows an IPv6 address with no brackets.
        let (host, port) = address.rsplit_once(':').unwrap_or((address, "1883"));
        let url = match host.parse::<Ipv6Addr>() {
            Ok(ip) => format!("{scheme}://[{ip}]:{port}"),
            Err(_) => format!("{scheme}://{host}:{port}"),
        };
        match SecretUrl::parse(&url).is_ok_and(|it| it.check_as_broker().is_ok()) {
            true => Ok(toml::string(&url)),
            false => Err(line.error("needs HOST or HOST:PORT")),
        }
    };
    let urls: Vec<_> = line
        .value
        .split_whitespace()
        .map(url)
        .collect::<Result<_, _>>()?;
    Ok(match &urls[..] {
        [only] => only.clone(),
        _ => format!("[{}]", urls.join(", ")),
    })
}

/// These values are taken whole, since a `#` may be part of them.
fn login(scope: &Scope, name: &str) -> Vec<Setting> {
    let given = |names| scope.last_of(names).filter(|it| !it.raw_value.is_empty());
    let user = given(&["remote_username", "username"]);
    let mut password = given(&["remote_password", "password"]);
    if let Some(password) = password.take_if(|_| user.is_none()) {
        password.drop_because("there is no remote_username to go with it");
    } else if let Some(password) = password {
        password.remark("the result holds this password, so keep it private");
    }
    let client_id = given(&["remote_clientid", "clientid"]);
    let lines = [
        ("user", user),
        ("password", password),
        ("client_id", client_id),
    ];
    let mut settings = Vec::new();
    for (key, line) in lines
        .into_iter()
        .filter_map(|(key, line)| Some((key, line?)))
    {
        line.carry();
        settings.push((key, toml::string(&line.raw_value)));
    }
    // Mosquitto's default keeps the session that the peer has for it, and any rights by client id.
    if client_id.is_none()
        && let Ok(host) = fs::read_to_string("/proc/sys/kernel/hostname")
    {
        settings.push((
            "client_id",
            toml::string(&format!("{}.{name}", host.trim())),
        ));
    }
    settings
}

/// The TLS settings, if there is a CA. Without one, Mosquitto connects in the clear.
fn tls(scope: &Scope) -> Result<Option<Vec<Setting>>, FileError> {
    let has_os_certs = scope.is_on("bridge_tls_use_os_certs")?;
    let has_file = scope.get("bridge_cafile").is_some();
    if !has_file && !has_os_certs && scope.get("bridge_capath").is_none() {
        scope.carry(&["bridge_tls_use_os_certs"]);
        return Ok(None);
    }
    if !has_os_certs || !has_file {
        scope.carry(&["bridge_tls_use_os_certs"]);
    }
    if !has_os_certs && !has_file {
        scope.carry(&["bridge_capath"]);
    }
    let mut settings = Vec::new();
    for (key, name) in [
        ("tls.ca", "bridge_cafile"),
        ("tls.cert", "bridge_certfile"),
        ("tls.key", "bridge_keyfile"),
    ] {
        scope.carry(&[name]);
        settings.extend(scope.path(name)?.map(|path| (key, toml::path(&path))));
    }
    if let Some(alpn) = scope.get("bridge_alpn") {
        alpn.carry();
        settings.push(("tls.alpn", toml::string(&alpn.value)));
    }
    Ok(Some(settings))
}

fn session(scope: &Scope) -> Result<Vec<Setting>, FileError> {
    scope.carry(&[
        "bridge_protocol_version",
        "keepalive_interval",
        "bridge_outgoing_retain",
    ]);
    for (name, value) in AS_IT_IS {
        scope
            .get(name)
            .filter(|it| it.value == value)
            .inspect(|it| it.carry());
    }
    // With no such line, a bridge tries MQTT 5 and falls back to Mosquitto's default.
    let version = scope
        .get("bridge_protocol_version")
        .map(|line| match &*line.value {
            "mqttv31" => Ok("3.1"),
            "mqttv311" => Ok("3.1.1"),
            "mqttv50" => Ok("5"),
            _ => Err(line.invalid("mqttv31, mqttv311 or mqttv50")),
        });
    let version = version.transpose()?.map(|it| ("version", toml::string(it)));
    let keepalive = scope.get("keepalive_interval");
    let keepalive = keepalive.map_or(Ok(DEFAULT_KEEPALIVE), Directive::number)?;
    let mut settings = Vec::from_iter(version);
    settings.push(("keepalive", keepalive.max(SHORTEST_KEEPALIVE).to_string()));
    let retain = scope.flag("bridge_outgoing_retain")?;
    settings.extend(retain.map(|retain| ("retain", retain.to_string())));
    Ok(settings)
}

/// One direction of a line `topic PATTERN [DIRECTION [QOS [LOCAL_PREFIX REMOTE_PREFIX]]]`.
#[derive(Clone, Copy)]
struct TopicRule<'a> {
    line: &'a Directive,
    is_out: bool,
    filter: &'a str,
    qos: u8,
    local_prefix: &'a str,
    remote_prefix: &'a str,
}

fn rules<'a>(scope: &Scope<'a>) -> Result<Vec<TopicRule<'a>>, FileError> {
    let mut rules = Vec::new();
    for line in scope.every("topic") {
        let directions = TopicRule::parse(line)?;
        match directions.iter().try_for_each(TopicRule::check) {
            Ok(()) => rules.extend(directions),
            Err(why) => line.drop_because(&why),
        }
    }
    Ok(rules)
}

impl<'a> TopicRule<'a> {
    fn parse(line: &'a Directive) -> Result<Vec<Self>, FileError> {
        let text = &*line.raw_value;
        let quoted = text.strip_prefix('"').and_then(|rest| rest.split_once('"'));
        let (filter, rest) = quoted
            .or(text.split_once(char::is_whitespace))
            .unwrap_or((text, ""));
        let words = rest
            .split_whitespace()
            .take_while(|word| !word.starts_with('#'));
        let mut words = words.map(|word| if word == "\"\"" { "" } else { word });
        let directions: &[bool] = match &*words.next().unwrap_or("out").to_ascii_lowercase() {
            "out" => &[true],
            "in" => &[false],
            "both" => &[true, false],
            _ => return Err(line.error("needs out, in or both after its pattern")),
        };
        let Ok(qos @ 0..=2) = words.next().unwrap_or("0").parse() else {
            return Err(line.error("needs a QoS of 0, 1 or 2 after its direction"));
        };
        let [local_prefix, remote_prefix] =
            [words.next(), words.next()].map(Option::unwrap_or_default);
        let rule = |&is_out| Self {
            line,
            is_out,
            filter,
            qos,
            local_prefix,
            remote_prefix,
        };
        Ok(directions.iter().map(rule).collect())
    }

    fn check(&self) -> Result<(), String> {
        let (source, destination) = match self.is_out {
            true => (self.local_prefix, self.remote_prefix),
            false => (self.remote_prefix, self.local_prefix),
        };
        BridgeRule::new(self.filter, source, destination, QoS::AtLeastOnce).map(drop)
    }

    /// Marks the line as carried over, and gives the rule as TOML.
    fn carry(&self) -> String {
        self.line.carry();
        match (self.qos, self.is_out) {
            (2, _) => self.line.remark("messages cross at QoS 1"),
            (0, true) => self
                .line
                .remark("messages go out at QoS 1, so that none is lost"),
            _ => {}
        }
        let mut fields = vec![format!("filter = {}", toml::string(self.filter))];
        for (key, prefix) in [
            ("local_prefix", self.local_prefix),
            ("remote_prefix", self.remote_prefix),
        ] {
            if !prefix.is_empty() {
                fields.push(format!("{key} = {}", toml::string(prefix)));
            }
        }
        if !self.is_out {
            fields.push(format!("qos = {}", self.qos.min(1)));
        }
        format!("{{ {} }}", fields.join(", "))
    }
}
