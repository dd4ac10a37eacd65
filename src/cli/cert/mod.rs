//! `caddis cert`: a development CA, with server and client certificates.

mod revoke;

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, PKCS_RSA_SHA256, PublicKeyData,
};
use x509_parser::pem::parse_x509_pem;

use super::{CliError, CliResult};
use crate::config::{FileError, read_pem};

const CA_NAME: &str = "Caddis development CA";
const LOCAL_HOSTS: [&str; 3] = ["localhost", "127.0.0.1", "::1"];
const CA_LIFE: Duration = Duration::from_hours(10 * 365 * 24);
/// Apple's systems refuse a server certificate that is good for more than 825 days.
const LEAF_LIFE: Duration = Duration::from_hours(800 * 24);

#[derive(clap::Args)]
#[group(id = "cert")]
pub(super) struct Args {
    /// Where the files go. A CA that is already there is used again
    #[arg(long, value_name = "DIR", default_value = "certs")]
    dir: PathBuf,
    /// A name or address of the server, besides localhost. May be repeated
    #[arg(long, value_name = "NAME", value_parser = host_name)]
    host: Vec<String>,
    /// A user to make NAME.crt and NAME.key for. May be repeated [default: client]
    #[arg(long, value_name = "NAME", value_parser = client_name)]
    client: Vec<String>,
    /// Make a CA whose keys are RSA, for clients that know no elliptic-curve certificates
    #[arg(long)]
    rsa: bool,
    /// Add NAME.crt to ca.crl, the file for tls.crl. May be repeated
    #[arg(long, value_name = "NAME", value_parser = client_name)]
    #[arg(conflicts_with_all = ["host", "client", "rsa"])]
    revoke: Vec<String>,
}

fn host_name(name: &str) -> Result<String, &'static str> {
    let is_label = |c: char| c.is_ascii_alphanumeric() || "-_.*".contains(c);
    if name.parse::<std::net::IpAddr>().is_ok() || (!name.is_empty() && name.chars().all(is_label))
    {
        Ok(name.to_owned())
    } else {
        Err("expected a host name or an IP address, with no scheme or port")
    }
}

fn client_name(name: &str) -> Result<String, &'static str> {
    match name {
        "ca" | "server" => Err("that name's files are the CA's or the server's"),
        _ if name.is_empty() || name.contains(|c: char| c == '/' || c.is_control()) => {
            Err("a name cannot be empty, or hold a slash or a control character")
        }
        _ => Ok(name.to_owned()),
    }
}

pub(super) fn run(args: Args) -> CliResult {
    let Args {
        dir,
        host,
        client,
        rsa,
        revoke,
    } = args;
    let pair = |name: &str| Pair::new(&dir, name);
    let (ca, server) = (pair("ca"), pair("server"));
    if !revoke.is_empty() {
        return revoke::revoke(&dir, &load_ca(&ca)?, &revoke);
    }

    // A file that is asked for by name must be new. The defaults are made only if missing.
    let mut leaves = Vec::new();
    if !host.is_empty() || !server.exists() {
        let hosts = host.iter().map(String::as_str).chain(LOCAL_HOSTS);
        let hosts: Vec<_> = hosts.map(str::to_owned).collect();
        let usage = ExtendedKeyUsagePurpose::ServerAuth;
        leaves.push((server, leaf(&hosts[0].clone(), hosts, usage)?));
    }
    let default = (client.is_empty() && !pair("client").exists()).then_some("client");
    for name in client.iter().map(String::as_str).chain(default) {
        let usage = ExtendedKeyUsagePurpose::ClientAuth;
        leaves.push((pair(name), leaf(name, Vec::new(), usage)?));
    }
    if let Some((taken, _)) = leaves.iter().find(|(pair, _)| pair.exists()) {
        let cause = "already exists; remove it and its key to make new ones";
        return Err(FileError::new(&taken.cert, cause).into());
    }
    let lacks_list =
        !dir.join(revoke::LIST_FILE).exists() && (ca.key.exists() || !leaves.is_empty());
    if leaves.is_empty() && !lacks_list {
        let (folder, advice) = (
            dir.display(),
            "add a user with --client NAME, or choose another --dir",
        );
        let said = writeln!(
            io::stdout(),
            "{folder} has its certificates already; {advice}"
        );
        return Ok(said?);
    }

    fs::create_dir_all(&dir).map_err(|error| FileError::new(&dir, error))?;
    let issuer = match ca.exists() {
        true => load_ca(&ca)?,
        false => make_ca(&ca, rsa)?,
    };
    let algorithm = issuer.key().algorithm();
    if rsa && *algorithm != PKCS_RSA_SHA256 {
        let cause = "this CA is not RSA, so such clients could not check it; choose another --dir";
        return Err(FileError::new(&ca.cert, cause).into());
    }
    if lacks_list {
        revoke::revoke(&dir, &issuer, &[])?;
    }
    for (pair, mut params) in leaves {
        if *algorithm == PKCS_RSA_SHA256 {
            // Old clients exchange keys by RSA, with a TLS proxy.
            params.key_usages.push(KeyUsagePurpose::KeyEncipherment);
        }
        let key = KeyPair::generate_for(algorithm)?;
        pair.write(&params.signed_by(&key, &issuer)?.pem(), &key)?;
    }
    Ok(())
}

/// When what is signed starts to count, for devices whose clocks are behind.
fn yesterday() -> SystemTime {
    SystemTime::now() - Duration::from_hours(24)
}

fn params(name: &str, hosts: Vec<String>, life: Duration) -> Result<CertificateParams, CliError> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.not_before = yesterday().into();
    params.not_after = (SystemTime::now() + life).into();
    Ok(params)
}

fn leaf(
    name: &str,
    hosts: Vec<String>,
    usage: ExtendedKeyUsagePurpose,
) -> Result<CertificateParams, CliError> {
    let mut params = params(name, hosts, LEAF_LIFE)?;
    params.is_ca = IsCa::ExplicitNoCa;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![usage];
    // OpenSSL's strict mode, which Python turns on, demands this extension.
    params.use_authority_key_identifier_extension = true;
    Ok(params)
}

fn ca_params() -> Result<CertificateParams, CliError> {
    let mut params = params(CA_NAME, Vec::new(), CA_LIFE)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok(params)
}

fn make_ca(pair: &Pair, is_rsa: bool) -> Result<Issuer<'static, KeyPair>, CliError> {
    let algorithm = match is_rsa {
        true => &PKCS_RSA_SHA256,
        false => &PKCS_ECDSA_P256_SHA256,
    };
    let (params, key) = (ca_params()?, KeyPair::generate_for(algorithm)?);
    pair.write(&params.self_signed(&key)?.pem(), &key)?;
    Ok(Issuer::new(params, key))
}

fn load_ca(pair: &Pair) -> Result<Issuer<'static, KeyPair>, CliError> {
    let (cert, key) = (read_pem(&pair.cert)?, read_pem(&pair.key)?);
    let ours = KeyPair::from_pem(&key).ok().filter(|key| {
        let pem = parse_x509_pem(cert.as_bytes()).ok();
        let cert = pem.as_ref().and_then(|(_, pem)| pem.parse_x509().ok());
        cert.is_some_and(|cert| {
            cert.subject().to_string() == format!("CN={CA_NAME}")
                && cert.public_key().raw == key.subject_public_key_info()
        })
    });
    let cause = "this and its key are not a CA that `caddis cert` made; choose another --dir";
    let key = ours.ok_or_else(|| FileError::new(&pair.cert, cause))?;
    Ok(Issuer::new(ca_params()?, key))
}

/// The files of a certificate and of its key.
struct Pair {
    cert: PathBuf,
    key: PathBuf,
}

impl Pair {
    fn new(folder: &Path, name: &str) -> Self {
        Self {
            cert: folder.join(format!("{name}.crt")),
            key: folder.join(format!("{name}.key")),
        }
    }

    fn exists(&self) -> bool {
        self.cert.exists() || self.key.exists()
    }

    fn write(&self, cert: &str, key: &KeyPair) -> CliResult {
        let key = key.serialize_pem();
        for (path, text, mode) in [(&self.key, &*key, 0o600), (&self.cert, cert, 0o644)] {
            let mut options = OpenOptions::new();
            let file = options.write(true).create_new(true).mode(mode).open(path);
            file.and_then(|mut file| file.write_all(text.as_bytes()))
                .map_err(|error| FileError::new(path, error))?;
        }
        let (cert, key) = (self.cert.display(), self.key.display());
        Ok(writeln!(io::stdout(), "wrote {cert} and {key}")?)
    }
}
