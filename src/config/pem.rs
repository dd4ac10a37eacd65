//! Reading certificates and keys from PEM files.

use std::path::Path;

use rustls_pki_types::pem::{self, PemObject};
use rustls_pki_types::{CertificateDer, PrivateKeyDer};

use super::{FileError, read_text, significant_lines};

/// This replaces the parser's own errors, which quote the file and so could reveal a key.
const DAMAGED_PEM: &str = "a PEM block is cut short or damaged";

/// The text of a PEM file, as tidy as its parser needs it.
pub(crate) fn read_pem(path: &Path) -> Result<String, FileError> {
    let text = read_text(path)?;
    let lines = significant_lines(&text).flat_map(|(_, line)| [line, "\n"]);
    // Joining files that lack a last newline puts a block's start on the line that ends another.
    Ok(String::from_iter(lines).replace("-----BEGIN ", "\n-----BEGIN "))
}

/// Reads a file's certificates, and fails unless there is at least one.
pub(crate) fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, FileError> {
    let found: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(read_pem(path)?.as_bytes()).collect();
    match found {
        Ok(chain) if !chain.is_empty() => Ok(chain),
        Ok(_) => Err(FileError::new(path, no_pem("certificate"))),
        Err(_) => Err(FileError::new(path, DAMAGED_PEM)),
    }
}

pub(crate) fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>, FileError> {
    let text = read_pem(path)?;
    let fault = |cause| FileError::new(path, cause);
    if text.contains("BEGIN ENCRYPTED PRIVATE KEY") || text.contains("Proc-Type: 4,ENCRYPTED") {
        return Err(fault(
            "the key is encrypted; decrypt it with `openssl pkey -in OLD -out NEW`",
        ));
    }
    PrivateKeyDer::from_pem_slice(text.as_bytes()).map_err(|error| match error {
        pem::Error::NoItemsFound => FileError::new(path, no_pem("private key")),
        _ => fault(DAMAGED_PEM),
    })
}

fn no_pem(wanted: &str) -> String {
    format!("holds no PEM {wanted}, which is UTF-8 text with a -----BEGIN line")
}
