//! Users, certificates and outside programs.

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::num::NonZeroU32;
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::sync::Arc;

use aws_lc_rs::pbkdf2;
use base64::prelude::{BASE64_STANDARD, Engine};
use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{
    ClientConfig, ClientConnection, DEFAULT_VERSIONS, HandshakeKind, RootCertStore, StreamOwned,
    SupportedProtocolVersion,
};

use crate::support::*;

/// Everyone's password, unless a test says otherwise.
pub const PASSWORD: &str = "correct horse: $battery";

/// `[auth]` with the files `passwd` and `acl`, and one admin.
pub const AUTH: &str = "[auth]\npassword_file = 'passwd'\nacl_file = 'acl'\nadmins = ['admin']\n";

pub fn entry(user: &str, password: &str) -> String {
    let (salt, mut hash) = (b"twelve bytes", [0; 64]);
    let (sha512, once) = (pbkdf2::PBKDF2_HMAC_SHA512, NonZeroU32::MIN);
    pbkdf2::derive(sha512, once, salt, password.as_bytes(), &mut hash);
    let (salt, hash) = (BASE64_STANDARD.encode(salt), BASE64_STANDARD.encode(hash));
    format!("{user}:$7$1${salt}${hash}\n")
}

pub fn passwords(users: &[&str]) -> String {
    users.iter().map(|user| entry(user, PASSWORD)).collect()
}

/// A broker with these users and this ACL. `config` continues the `[auth]` table.
pub fn guarded(config: &str, users: &[&str], acl: &str) -> Setup {
    let setup = Setup::new(&format!("{AUTH}{config}"));
    setup.file("passwd", passwords(users)).file("acl", acl)
}

pub fn login<'a>(user: &'a str, client_id: &'a str) -> Connect<'a> {
    Connect {
        user_name: Some(user),
        password: Some(PASSWORD.as_bytes()),
        ..Connect::new(V5, client_id)
    }
}

pub fn durable_login<'a>(user: &'a str, client_id: &'a str) -> Connect<'a> {
    Connect {
        clean_start: false,
        session_expiry: u32::MAX,
        ..login(user, client_id)
    }
}

/// What CONNACK says to this name and password.
#[track_caller]
pub fn try_login(address: SocketAddr, user: &str, password: &str) -> Result<(), Answer> {
    Client::dial(address).try_connect(&Connect {
        password: Some(password.as_bytes()),
        ..login(user, "")
    })
}

/// Text as a careless editor on Windows leaves it.
pub fn untidy(text: &str) -> String {
    format!("\u{FEFF}{}", text.trim_end().replace('\n', " \t\r\n  \r\n"))
}

#[track_caller]
pub fn assert_says(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in: {text}");
    }
}

pub fn folder_of(setup: &Setup) -> std::path::PathBuf {
    setup.path("")
}

pub fn output(command: &mut Command, input: &str) -> Output {
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = piped.stderr(Stdio::piped()).spawn().expect("the program");
    // A program that refuses its arguments does not read.
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    child.wait_with_output().unwrap()
}

/// Runs a program that must succeed, and returns its standard output.
#[track_caller]
pub fn succeed(command: &mut Command, input: &str) -> String {
    let output = output(command, input);
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Runs a program that must exit with `code`, and returns its standard error.
#[track_caller]
pub fn fail(command: &mut Command, input: &str, code: i32) -> String {
    let output = output(command, input);
    assert_eq!(output.status.code(), Some(code), "{command:?}: {output:?}");
    String::from_utf8(output.stderr).unwrap()
}

/// Makes `ca`, `server` and `ann`, each as `.crt` and `.key`.
pub fn make_certificates(folder: &Path) {
    let arguments = ["cert", "--client", "ann", "--dir"];
    succeed(caddis().args(arguments).arg(folder), "");
}

#[track_caller]
pub fn openssl(setup: &Setup, arguments: &str) {
    let mut command = Command::new("openssl");
    command.current_dir(folder_of(setup));
    succeed(command.args(arguments.split(' ')), "");
}

/// Signs a key with no extensions, as Mosquitto's recipe does on OpenSSL 3.0. `ca` signs itself.
pub fn sign_as_version_1(setup: &Setup, name: &str, common_name: &str) {
    // From 3.2 on, OpenSSL makes v1 only on request, and only with `req`.
    let help = output(Command::new("openssl").args(["req", "-help"]), "");
    let has_flag = [help.stdout, help.stderr]
        .concat()
        .windows(7)
        .any(|w| w == b"-x509v1");
    let request = format!("req -new -key {name}.key -subj /CN={common_name}");
    let sign = match name {
        "ca" => "-key ca.key -out ca.crt".to_owned(),
        _ => format!("-CA ca.crt -CAkey ca.key -out {name}.crt"),
    };
    if has_flag {
        openssl(
            setup,
            &format!("{request} -x509v1 -config /dev/null {sign}"),
        );
    } else {
        openssl(setup, &format!("{request} -out csr"));
        openssl(setup, &format!("x509 -req -in csr {sign}"));
    }
}

pub fn listener(protocol: &str, more: &str) -> String {
    format!("[[listener]]\nprotocol = '{protocol}'\nbind = '127.0.0.1:0'\n{more}\n")
}

pub const SERVER_TLS: &str = "tls = { cert = 'server.crt', key = 'server.key' }";
pub const MUTUAL_TLS: &str =
    "tls = { cert = 'server.crt', key = 'server.key', client_ca = 'ca.crt' }";

/// A TLS client that trusts `ca.crt` in a folder.
#[derive(Clone)]
pub struct TlsClient(pub ClientConfig);

impl TlsClient {
    /// `user` names a certificate and key in the folder.
    pub fn new(folder: &Path, user: Option<&str>) -> Self {
        Self::with_versions(folder, user, DEFAULT_VERSIONS)
    }

    pub fn with_versions(
        folder: &Path,
        user: Option<&str>,
        versions: &[&'static SupportedProtocolVersion],
    ) -> Self {
        let read = |name: &str| fs::read(folder.join(name)).unwrap();
        let certificate = |name: &str| CertificateDer::from_pem_slice(&read(name)).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(certificate("ca.crt")).unwrap();
        let provider = tokio_rustls::rustls::crypto::aws_lc_rs::default_provider();
        let config = ClientConfig::builder_with_provider(provider.into());
        let config = config.with_protocol_versions(versions).unwrap();
        let config = config.with_root_certificates(roots);
        let Some(user) = user else {
            return Self(config.with_no_client_auth());
        };
        let chain = vec![certificate(&format!("{user}.crt"))];
        let key = PrivateKeyDer::from_pem_slice(&read(&format!("{user}.key"))).unwrap();
        Self(config.with_client_auth_cert(chain, key).unwrap())
    }

    pub fn wrap<S: Read + Write>(&self, socket: S) -> StreamOwned<ClientConnection, S> {
        let name = "localhost".try_into().unwrap();
        let session = ClientConnection::new(Arc::new(self.0.clone()), name).unwrap();
        StreamOwned::new(session, socket)
    }

    pub fn dial(&self, address: SocketAddr) -> Client {
        Client::over(address, |socket| self.wrap(socket))
    }
}

pub fn socket(address: SocketAddr) -> TcpStream {
    let socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

/// An MQTT client on a WebSocket that was opened with the headers of `http`.
#[track_caller]
pub fn websocket(address: SocketAddr, http: Http) -> Client {
    Client::over(address, |socket| {
        WebSocket::open(socket, http, "/mqtt", "mqtt").unwrap()
    })
}

#[track_caller]
pub fn assert_round_trip(client: &mut Client, payload: &[u8]) {
    client.subscribe("round/trip", 1);
    client.publish("round/trip", payload, 1);
    assert!(client.receive().payload == payload);
}

/// How the handshake went, if the broker then answered. Clones of a client share its sessions.
pub fn visit(broker: &Broker, tls: &TlsClient, scheme: &str) -> Option<HandshakeKind> {
    let (request, answer): (&[u8], &[u8; 4]) = match scheme {
        "mqtts" => (b"\x10\x0c\0\x04MQTT\x04\x02\0\0\0\0", b"\x20\x02\0\0"),
        _ => (b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n", b"HTTP"),
    };
    let (mut stream, mut start) = (tls.wrap(socket(broker.address(scheme))), [0; 4]);
    stream.write_all(request).ok()?;
    stream.read_exact(&mut start).ok()?;
    assert_eq!(&start, answer);
    stream.conn.handshake_kind()
}
