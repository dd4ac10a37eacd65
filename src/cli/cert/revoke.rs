//! The development CA's revocation list.

use std::io::{self, Write};
use std::path::Path;
use std::time::SystemTime;

use rcgen::{
    CertificateRevocationListParams, Issuer, KeyIdMethod, KeyPair, PublicKeyData,
    RevokedCertParams, SerialNumber,
};
use x509_parser::num_bigint::BigUint;
use x509_parser::{parse_x509_certificate, parse_x509_crl};

use super::{CA_LIFE, Pair, yesterday};
use crate::cli::replace::LockedFile;
use crate::cli::{CliError, CliResult};
use crate::config::{FileError, certificates};
use crate::net::tls::{read_crls, verify_issuer};

pub(super) const LIST_FILE: &str = "ca.crl";

/// Adds these users' certificates to the folder's list, which is made if need be.
pub(super) fn revoke(folder: &Path, ca: &Issuer<'_, KeyPair>, users: &[String]) -> CliResult {
    let path = folder.join(LIST_FILE);
    let key = ca.key().subject_public_key_info();
    let file = LockedFile::lock(&path).map_err(|error| FileError::new(&path, error))?;
    let (mut revoked_certs, number) = match path.exists() {
        true => read_list(&path, &key)?,
        false => Default::default(),
    };
    for user in users {
        let serial_number = serial_of(&Pair::new(folder, user).cert, &key)?;
        if !(revoked_certs.iter()).any(|it| it.serial_number == serial_number) {
            revoked_certs.push(RevokedCertParams {
                serial_number,
                revocation_time: SystemTime::now().into(),
                reason_code: None,
                invalidity_date: None,
            });
        }
    }
    let list = CertificateRevocationListParams {
        this_update: yesterday().into(),
        next_update: (SystemTime::now() + CA_LIFE).into(),
        crl_number: serial(&(number + 1_u8)),
        issuing_distribution_point: None,
        revoked_certs,
        key_identifier_method: KeyIdMethod::Sha256,
    };
    let replaced = file.replace(list.signed_by(ca)?.pem()?.as_bytes(), 0o644);
    replaced.map_err(|error| FileError::new(&path, error))?;
    Ok(writeln!(io::stdout(), "wrote {}", path.display())?)
}

/// The entries of the CA's list, and its number.
fn read_list(path: &Path, ca_key: &[u8]) -> Result<(Vec<RevokedCertParams>, BigUint), CliError> {
    let lists = read_crls(path)?;
    let list = match &lists[..] {
        [der] if verify_issuer(der, ca_key).is_ok() => parse_x509_crl(der).ok(),
        _ => None,
    };
    let cause = "this is not one revocation list, of the CA beside it";
    let (_, list) = list.ok_or_else(|| FileError::new(path, cause))?;
    let entries = (list.iter_revoked_certificates()).map(|entry| RevokedCertParams {
        serial_number: serial(entry.serial()),
        revocation_time: entry.revocation_date.to_datetime(),
        reason_code: None,
        invalidity_date: None,
    });
    Ok((
        entries.collect(),
        list.crl_number().cloned().unwrap_or_default(),
    ))
}

fn serial_of(path: &Path, ca_key: &[u8]) -> Result<SerialNumber, FileError> {
    let der = certificates(path)?.swap_remove(0);
    match parse_x509_certificate(&der) {
        Ok((_, it)) if verify_issuer(&der, ca_key).is_ok() => Ok(serial(&it.serial)),
        _ => Err(FileError::new(path, "the CA beside it did not sign this")),
    }
}

fn serial(number: &BigUint) -> SerialNumber {
    number.to_bytes_be().into()
}
