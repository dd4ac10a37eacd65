//! Throwaway certificates, passwords and access rules.

use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use aws_lc_rs::digest::{SHA512, digest};
use base64::prelude::{BASE64_STANDARD, Engine};
use jsonwebtoken::{Algorithm, EncodingKey, Header, get_current_timestamp};
use serde_json::{Value, json};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};

use crate::Result;

pub const CERTIFICATE: &str = "server.crt";
pub const KEY: &str = "server.key";
pub const PASSWORDS: &str = "passwd";
pub const ACL: &str = "acl";

pub const TOKEN_KEY: &str = "tokens.pem";

pub const ADMIN: &str = "admin";
pub const PASSWORD: &str = "bench";
const USERS: usize = 1000;

/// User `n` may read and write `bench/device/n`.
pub fn user_name(number: usize) -> String {
    format!("user{number}")
}

/// Writes a P-256 certificate for localhost, and returns a client configuration that trusts it.
pub fn write_certificate(folder: &Path) -> Result<Arc<ClientConfig>> {
    let made = rcgen::generate_simple_self_signed(["localhost".to_owned()])?;
    fs::write(folder.join(CERTIFICATE), made.cert.pem())?;
    fs::write(folder.join(KEY), made.signing_key.serialize_pem())?;
    let mut roots = RootCertStore::empty();
    roots.add(made.cert.der().clone())?;
    let provider = Arc::new(crypto::aws_lc_rs::default_provider());
    let config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots);
    Ok(Arc::new(config.with_no_client_auth()))
}

/// The key that signs tokens, and its public half as PEM.
static ISSUER: LazyLock<(EncodingKey, String)> = LazyLock::new(|| {
    let pair =
        rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).expect("P-256 is supported");
    (
        EncodingKey::from_ec_der(&pair.serialize_der()),
        pair.public_key_pem(),
    )
});

/// An ES256 token that lasts for an hour.
pub fn token_for(user: &str, rules: &Value) -> Result<String> {
    let claims = json!({"sub": user, "acl": rules, "exp": get_current_timestamp() + 3600});
    Ok(jsonwebtoken::encode(
        &Header::new(Algorithm::ES256),
        &claims,
        &ISSUER.0,
    )?)
}

/// Writes a password file, the key for tokens, and an ACL in which the rule that the load needs is each user's last.
pub fn write_users(folder: &Path) -> Result<()> {
    // The cheapest kind of hash: logging in is not what is measured.
    let salt = b"twelve bytes";
    let hash = digest(&SHA512, &[PASSWORD.as_bytes(), salt].concat());
    let (salt, hash) = (BASE64_STANDARD.encode(salt), BASE64_STANDARD.encode(hash));
    let mut passwords = format!("{ADMIN}:$6${salt}${hash}\n");
    let mut acl = "pattern readwrite reply/%c\npattern readwrite $kv/devices/%u/#\n".to_owned();
    for number in 0..USERS {
        let user = user_name(number);
        writeln!(passwords, "{user}:$6${salt}${hash}")?;
        writeln!(
            acl,
            "user {user}\ntopic deny bench/device/{number}/secret\ntopic read bench/broadcast/#\n\
             topic write bench/+/{number}/status\ntopic readwrite bench/device/{number}/#"
        )?;
    }
    fs::write(folder.join(PASSWORDS), passwords)?;
    fs::write(folder.join(TOKEN_KEY), &ISSUER.1)?;
    Ok(fs::write(folder.join(ACL), acl)?)
}

/// An ACL of 11 patterns, after `more`. Anonymous clients may send commands and be bystanders.
pub fn fleet_acl(more: &str) -> String {
    let mut acl = format!("{more}topic write fleet/command\ntopic readwrite bystanders/#\n");
    for part in "status telemetry events logs config jobs shadow update alarms reply".split(' ') {
        acl += &format!("pattern readwrite fleet/%u/%c/{part}/#\n");
    }
    acl + "pattern read fleet/command\n"
}
