//! Mosquitto's listeners, and which of them Caddis can serve as strictly.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;

use super::access::{self, ListenerAccess};
use super::directives::{Directive, Directives, Scope};
use super::toml::{self, Document};
use crate::config::certificates;
use crate::config::{Bind, FileError};
use crate::net::tls::entry_without_root;

const DEFAULT_PORT: u16 = 1883;

/// The directives that belong to a listener, and are carried over or dropped with it.
const OWN_DIRECTIVES: &[&str] = &[
    "listener",
    "port",
    "bind_address",
    "bind_interface",
    "socket_domain",
    "protocol",
    "enable_proxy_protocol",
    "proxy_protocol_v2_require_tls",
    "certfile",
    "keyfile",
];
const CLIENT_CERTIFICATE_DIRECTIVES: &[&str] = &[
    "require_certificate",
    "cafile",
    "crlfile",
    "use_identity_as_username",
];

/// Restrictions that Caddis cannot keep, so that the listener would be more open than it was.
const IRREPLACEABLE: &[&str] = &["mount_point", "psk_hint", "tls_engine"];

/// What systems call their loopback interface.
const LOOPBACK_INTERFACES: [&str; 2] = ["lo", "lo0"];

pub struct ImportedListener<'a> {
    pub scope: Scope<'a>,
    pub access: ListenerAccess<'a>,
    bind: Bind,
    is_websocket: bool,
    tls: Option<TlsFiles>,
}

struct TlsFiles {
    cert: PathBuf,
    key: PathBuf,
    chain: Option<PathBuf>,
    client_ca: Option<PathBuf>,
    crl: Option<PathBuf>,
}

/// Why a listener is left out.
type Obstacle = String;

/// The listeners that can be carried over. The others are reported.
pub fn read(directives: &Directives) -> Result<Vec<ImportedListener<'_>>, FileError> {
    let all = directives.all();
    let explicit = all.every("listener").map(|listener| listener.listener);
    let mut scopes: Vec<_> = explicit.map(|at| directives.of_listener(at)).collect();

    let is_per_listener = all.is_on("per_listener_settings")?;
    for scope in &mut scopes {
        check_owner_is_clear(scope, is_per_listener)?;
        scope.0.retain(|directive| !is_default(directive));
    }
    let mut default = directives.of_listener(None);
    default.0.retain(|directive| !is_default(directive));
    default.0.extend(all.0.iter().copied().filter(is_default));
    let has_default = default.0.iter().any(is_default);
    let is_local_only = scopes.is_empty() && !has_default;
    if has_default || is_local_only {
        scopes.insert(0, default);
    } else {
        let mut strays = [OWN_DIRECTIVES, CLIENT_CERTIFICATE_DIRECTIVES, IRREPLACEABLE].concat();
        if is_per_listener {
            strays.extend(access::DIRECTIVES);
        }
        let strays = strays.iter().flat_map(|name| default.every(name));
        strays.for_each(|stray| stray.drop_because("no listener comes before it in its file"));
    }

    let mut listeners = Vec::new();
    for scope in scopes {
        let access = ListenerAccess::read(directives, &scope, is_local_only)?;
        match ImportedListener::new(&scope, access.clone(), is_local_only)? {
            Ok(listener) => listeners.push(listener),
            Err(obstacle) => leave_out(&scope, &access, &obstacle),
        }
    }
    Ok(listeners)
}

/// Whether this is one of the two directives that always describe the default listener.
fn is_default(directive: &&Directive) -> bool {
    ["port", "bind_address"].contains(&&*directive.name)
}

/// What follows a `listener` and then a `port` belongs to the first in Mosquitto 2.0, and to the
/// second in 2.1. A wrong guess would leave one of them unguarded.
fn check_owner_is_clear(scope: &Scope, is_per_listener: bool) -> Result<(), FileError> {
    let mut names = [OWN_DIRECTIVES, CLIENT_CERTIFICATE_DIRECTIVES, IRREPLACEABLE].concat();
    names.extend(["use_subject_as_username", "use_username_as_clientid"]);
    names.extend(["listener_allow_anonymous", "plugin_use"]);
    if is_per_listener {
        names.extend(access::DIRECTIVES);
        names.extend(["plugin", "auth_plugin"]);
    }
    let mut later = scope.0.iter().copied().skip_while(|it| !is_default(it));
    match later.find(|it| !is_default(it) && names.contains(&&*it.name)) {
        Some(directive) => Err(directive.error(
            "follows a listener and then port or bind_address, so Mosquitto 2.0 and 2.1 give it \
             to different listeners; move port and bind_address above the first listener",
        )),
        None => Ok(()),
    }
}

impl<'a> ImportedListener<'a> {
    fn new(
        scope: &Scope<'a>,
        access: ListenerAccess<'a>,
        is_local_only: bool,
    ) -> Result<Result<Self, Obstacle>, FileError> {
        let is_websocket = match scope.get("protocol") {
            None => false,
            Some(protocol) => match protocol.value.to_ascii_lowercase().as_str() {
                "mqtt" => false,
                "websockets" => true,
                _ => return Ok(Err("its protocol is neither mqtt nor websockets".into())),
            },
        };
        let (bind, tls) = (bind(scope, is_local_only)?, tls(scope, &access)?);
        if let Some(directive) = scope.first_of(IRREPLACEABLE) {
            return Ok(Err(format!("Caddis has no {}", directive.name)));
        }
        if scope.is_on("proxy_protocol_v2_require_tls")? {
            return Ok(Err(
                "Caddis cannot tell whether a proxy's client used TLS".into()
            ));
        }
        if scope.is_on("use_username_as_clientid")? && access.has_acl() {
            let why = "without use_username_as_clientid a client could choose the ACL's %c";
            return Ok(Err(why.into()));
        }
        Ok(bind.and_then(|bind| {
            Ok(Self {
                scope: scope.clone(),
                access,
                bind,
                is_websocket,
                tls: tls?,
            })
        }))
    }

    pub fn wants_certificate(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.client_ca.is_some())
    }

    pub fn leave_out(&self, obstacle: &str) {
        leave_out(&self.scope, &self.access, obstacle);
    }

    fn write(&self, bind: &Bind, out: &mut Document) {
        out.table("[[listener]]");
        let protocol = if self.is_websocket { "http" } else { "mqtt" };
        out.set("protocol", toml::string(protocol));
        out.set("bind", toml::string(&bind.to_string()));
        if let Some(tls) = &self.tls {
            out.set("tls.cert", toml::path(&tls.cert));
            out.set("tls.key", toml::path(&tls.key));
            for (key, file) in [
                ("tls.chain", &tls.chain),
                ("tls.client_ca", &tls.client_ca),
                ("tls.crl", &tls.crl),
            ] {
                file.iter().for_each(|file| out.set(key, toml::path(file)));
            }
        }
        if let Some(directive) = self.scope.get("enable_proxy_protocol") {
            out.set("proxy_protocol", true);
            out.set("trusted_proxies", r#"["0.0.0.0/0", "::/0"]"#);
            if !bind.is_loopback() {
                directive.remark(
                    "as in Mosquitto, anyone's header is believed; narrow trusted_proxies to your proxies' addresses",
                );
            }
        }
        let origins = self.scope.every("websockets_origin");
        let origins: Vec<_> = origins.map(|origin| toml::string(&origin.value)).collect();
        if self.is_websocket && !origins.is_empty() {
            out.set("allowed_origins", format!("[{}]", origins.join(", ")));
        }
    }

    /// Whether the chain may be incomplete, since OpenSSL would complete it from a folder too.
    fn may_lack_chain(&self) -> bool {
        let has_chain = |tls: &TlsFiles| certificates(&tls.cert).is_ok_and(|chain| chain.len() > 1);
        self.scope.get("capath").is_some() && !self.tls.as_ref().is_none_or(has_chain)
    }

    fn report(&self) {
        self.scope.carry(OWN_DIRECTIVES);
        if self.wants_certificate() {
            self.scope.carry(CLIENT_CERTIFICATE_DIRECTIVES);
        }
        if self.tls.is_some() {
            self.scope.carry(&["cafile"]);
        }
        if let Some(certfile) = self.scope.get("certfile").filter(|_| self.may_lack_chain()) {
            certfile.remark(
                "Mosquitto also sent intermediates from capath; if there are any, \
                 tls.cert must hold them, as Let's Encrypt's fullchain.pem does",
            );
        }
        if let Some(protocol) = self.scope.get("protocol").filter(|_| self.is_websocket) {
            self.scope
                .every("websockets_origin")
                .for_each(Directive::carry);
            protocol.remark(
                "the port also serves the HTTP API and the dashboard, under the same login; \
                 a web page that connects without a password must be in allowed_origins",
            );
        }
    }
}

pub fn write(listeners: &[ImportedListener], out: &mut Document) {
    for listener in listeners {
        listener.write(&listener.bind, out);
        listener.report();
        let Bind::Address(address) = listener.bind else {
            continue;
        };
        let is_ipv4_twin = |other: &ImportedListener| matches!(other.bind, Bind::Address(SocketAddr::V4(v4)) if v4.port() == address.port());
        if address.ip() == Ipv6Addr::UNSPECIFIED && !listeners.iter().any(is_ipv4_twin) {
            let loopback = SocketAddr::new(Ipv4Addr::LOCALHOST.into(), address.port());
            listener.write(&Bind::Address(loopback), out);
            out.comment("Without this listener, the one above would accept IPv4 from anywhere.");
        }
    }
    // A file with no listener would get the default ones, HTTP among them.
    if listeners.is_empty() {
        out.table("[[listener]]");
        out.set("protocol", toml::string("mqtt"));
        out.set("bind", toml::string("localhost:1883"));
    }
    if !listeners.iter().any(|listener| listener.is_websocket) {
        out.gap();
        out.comment("For the dashboard and the HTTP API:");
        out.comment("[[listener]]");
        out.comment("protocol = \"http\"");
        out.comment("bind = \"localhost:8083\"");
    }
}

fn leave_out(scope: &Scope, access: &ListenerAccess, obstacle: &str) {
    let names = [OWN_DIRECTIVES, CLIENT_CERTIFICATE_DIRECTIVES, IRREPLACEABLE].concat();
    let names = names.iter().chain(&["capath", "max_connections"]);
    let drop_reason = format!("the listener is left out, because {obstacle}");
    for directive in names.flat_map(|name| scope.every(name)) {
        directive.drop_because(&drop_reason);
    }
    access.drop_because(&drop_reason);
}

fn bind(scope: &Scope, is_local_only: bool) -> Result<Result<Bind, Obstacle>, FileError> {
    let (port, host) = match scope.get("listener") {
        Some(listener) => {
            let mut words = listener.value.split_whitespace();
            let port = words.next().and_then(|port| port.parse().ok());
            (
                port.ok_or_else(|| listener.invalid("a port"))?,
                words.next(),
            )
        }
        None => (
            scope
                .get("port")
                .map_or(Ok(DEFAULT_PORT), Directive::number)?,
            scope.get("bind_address").map(|host| host.value.as_str()),
        ),
    };
    let is_ipv6 = match scope.get("socket_domain") {
        Some(domain) if domain.value.eq_ignore_ascii_case("ipv6") => Some(true),
        Some(domain) if domain.value.eq_ignore_ascii_case("ipv4") => Some(false),
        Some(domain) => return Err(domain.invalid("ipv4 or ipv6")),
        None => None,
    };
    if let Some(listener) = scope.get("listener").filter(|_| port == 0) {
        return Ok(Ok(Bind::Unix(listener.resolve(host.unwrap_or_default())?)));
    }
    let address = host.and_then(|host| host.trim_matches(['[', ']']).parse::<IpAddr>().ok());
    let host = match scope.get("bind_interface").map(|it| it.value.as_str()) {
        // Mosquitto does not start unless such an address is the interface's.
        Some(_) if address.is_some_and(|ip| !ip.is_unspecified()) => host,
        Some(interface) => Some(interface),
        None => host.or(is_local_only.then_some("localhost")),
    };
    let ip: IpAddr = match host {
        Some(name) if name == "localhost" || LOOPBACK_INTERFACES.contains(&name) => match is_ipv6 {
            None => return Ok(Ok(Bind::Localhost(port))),
            Some(true) => Ipv6Addr::LOCALHOST.into(),
            Some(false) => Ipv4Addr::LOCALHOST.into(),
        },
        Some(name) => match name.trim_matches(['[', ']']).parse() {
            Ok(ip) => ip,
            Err(_) => {
                return Ok(Err(format!(
                    "Caddis binds to addresses: put that of {name:?} in the listener line"
                )));
            }
        },
        None if is_ipv6 == Some(true) => Ipv6Addr::UNSPECIFIED.into(),
        None => {
            let directive = scope.first_of(&["listener", "port"]);
            if let Some(directive) = directive.filter(|_| is_ipv6.is_none()) {
                directive.remark(format!("on IPv4; bind = \"[::]:{port}\" takes IPv6 too"));
            }
            Ipv4Addr::UNSPECIFIED.into()
        }
    };
    Ok(Ok(Bind::Address(SocketAddr::new(ip, port))))
}

fn tls(
    scope: &Scope,
    access: &ListenerAccess,
) -> Result<Result<Option<TlsFiles>, Obstacle>, FileError> {
    let wants_certificate = scope.is_on("require_certificate")?;
    let (cert, key) = match (scope.path("certfile")?, scope.path("keyfile")?) {
        (Some(cert), Some(key)) => (cert, key),
        (None, None) if !wants_certificate => return Ok(Ok(None)),
        _ => return Ok(Err("TLS needs both certfile and keyfile".into())),
    };
    let chain = scope.path("cafile")?;
    let (mut client_ca, mut crl) = (None, None);
    if wants_certificate {
        (client_ca, crl) = (chain.clone(), scope.path("crlfile")?);
        // In Caddis a certificate is a whole login, and its common name is the user.
        let is_same_login = scope.is_on("use_identity_as_username")?
            || (scope.is_on("use_subject_as_username")? && !access.has_acl())
            || access.trusts_any_name();
        let obstacle = if client_ca.is_none() {
            Some("client certificates need a cafile: join the files of capath into one")
        } else if !is_same_login {
            Some("in Caddis a certificate alone logs in, as with use_identity_as_username true")
        } else {
            None
        };
        if let Some(obstacle) = obstacle {
            return Ok(Err(obstacle.into()));
        }
        // A file that cannot be read here is left to `caddis check`.
        if let Some(Ok(Some(name))) = client_ca.as_deref().map(entry_without_root) {
            return Ok(Err(format!(
                "cafile holds {name:?} without its issuer, which Caddis would trust and Mosquitto \
                 does not: remove it, or add the issuer"
            )));
        }
        if let Some(capath) = scope.get("capath") {
            capath.drop_because("only cafile is trusted: add these certificates to it");
        }
        if let Some(subject) = scope.get("use_subject_as_username") {
            subject.drop_because("the user name is always the certificate's common name");
        }
    } else if access::names_users_by_certificate(scope)? {
        let why = "Mosquitto refuses everyone where users are named by their certificates and \
                   require_certificate is off";
        return Ok(Err(why.into()));
    }
    Ok(Ok(Some(TlsFiles {
        cert,
        key,
        chain,
        client_ca,
        crl,
    })))
}
