//! Whom an outgoing connection trusts, and which certificate it shows.

use std::path::Path;
use std::sync::Arc;

use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use crate::config::{ClientTls, FileError, certificates, private_key};

/// The PEM files of an outgoing connection.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TlsPaths<'a> {
    /// The authorities to trust, or `None` for those of the system.
    pub ca: Option<&'a Path>,
    /// A client certificate and its key.
    pub identity: Option<(&'a Path, &'a Path)>,
}

impl TlsPaths<'_> {
    /// Reads the files. The result always verifies the server, and offers no ALPN.
    pub(crate) fn load(self) -> Result<ClientConfig, FileError> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match self.ca {
            Some(path) => certificates(path)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        let builder = ClientConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
            .with_safe_default_protocol_versions()
            .expect("the default provider has suites for the default versions")
            .with_root_certificates(roots);
        match self.identity {
            Some((cert, key)) => builder
                .with_client_auth_cert(certificates(cert)?, private_key(key)?)
                .map_err(|error| FileError::new(key, error)),
            None => Ok(builder.with_no_client_auth()),
        }
    }
}

impl<'a> From<&'a ClientTls> for TlsPaths<'a> {
    fn from(tls: &'a ClientTls) -> Self {
        Self {
            ca: tls.ca.as_deref(),
            identity: tls.cert.as_deref().zip(tls.key.as_deref()),
        }
    }
}
