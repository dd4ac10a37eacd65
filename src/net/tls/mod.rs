//! TLS on a listener: its files, its handshakes, and who a client's certificate names.

mod certificate;
mod chain;
mod client_ca;
mod crl;
mod explain;
mod name_constraints;
mod own_certificate;
mod revocation;
mod signature;

use std::io;
use std::sync::Arc;

use parking_lot::RwLock;
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::server::{Acceptor, NoServerSessionStorage, WebPkiClientVerifier};
use tokio_rustls::rustls::sign::SingleCertAndKey;
use tokio_rustls::server::TlsStream;

use super::client_socket::ClientSocket;
use crate::config::{FileError, Tls};
use client_ca::ClientCa;
pub(crate) use client_ca::entry_without_root;
use crl::RevocationLists;
pub(crate) use crl::read_crls;
use explain::explain;
use revocation::{RevocationWatch, Revocations};
pub(crate) use signature::verify_issuer;

/// The most that encryption adds to a record, which rustls leaves out of its own limit.
const CIPHER_OVERHEAD: usize = 24;
/// How much is encrypted ahead for a client that does not read. It is a copy of its own.
const UNSENT_BYTES: usize = 32 << 10;

/// One listener's TLS. Its certificates and its revocation lists are reloaded apart, so that a
/// broken key holds up no revocation.
pub(crate) struct ListenerTls {
    files: Tls,
    settings: RwLock<TlsSettings>,
    revocations: Option<Arc<Revocations>>,
}

#[derive(Clone)]
struct TlsSettings {
    config: Arc<ServerConfig>,
    client_ca: Option<Arc<ClientCa>>,
}

/// A connection that has finished its handshake.
pub(super) struct Secured {
    pub stream: TlsStream<ClientSocket>,
    pub revocation: Option<RevocationWatch>,
}

impl ListenerTls {
    pub(crate) fn load(files: &Tls) -> Result<Self, FileError> {
        let revocations = load_lists(files)?.map(|lists| Arc::new(Revocations::new(lists)));
        Ok(Self {
            settings: RwLock::new(TlsSettings::load(files, revocations.clone())?),
            files: files.clone(),
            revocations,
        })
    }

    pub(super) fn reload_certificates(&self) -> Result<(), FileError> {
        let settings = TlsSettings::load(&self.files, self.revocations.clone())?;
        *self.settings.write() = settings;
        Ok(())
    }

    pub(super) fn reload_revocations(&self) -> Result<(), FileError> {
        if let (Some(revocations), Some(lists)) = (&self.revocations, load_lists(&self.files)?) {
            revocations.replace(lists);
        }
        Ok(())
    }

    /// Runs the handshake. It also gives the name of the client's user, if a certificate is needed.
    pub(super) async fn accept(
        &self,
        socket: ClientSocket,
    ) -> io::Result<(Box<Secured>, Option<Arc<str>>)> {
        let greeted = LazyConfigAcceptor::new(Acceptor::default(), socket).await;
        let greeted = greeted.map_err(|error| explain(error, true))?;
        let TlsSettings { config, client_ca } = self.settings.read().clone();
        let has_common_suite = {
            let (hello, ours) = (
                greeted.client_hello(),
                &config.crypto_provider().cipher_suites,
            );
            (ours.iter()).any(|it| hello.cipher_suites().contains(&it.suite()))
        };
        let stream = greeted.into_stream(config).await;
        let mut stream = stream.map_err(|error| explain(error, has_common_suite))?;
        let (_, session) = stream.get_mut();
        session.set_buffer_limit(Some(UNSENT_BYTES));
        let (mut user, mut revocation) = (None, None);
        if let Some(client_ca) = client_ca {
            let presented = session.peer_certificates().unwrap_or_default();
            let (name, watch) = client_ca.admit(presented).map_err(io::Error::other)?;
            (user, revocation) = (Some(name), watch);
        }
        Ok((Box::new(Secured { stream, revocation }), user))
    }
}

impl TlsSettings {
    /// No ALPN is offered, as that would shut out clients that name a protocol of their own.
    fn load(tls: &Tls, revocations: Option<Arc<Revocations>>) -> Result<Self, FileError> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let algorithms = provider.signature_verification_algorithms;
        let client_ca = match &tls.client_ca {
            Some(path) => Some(Arc::new(ClientCa::load(path, revocations, algorithms)?)),
            None => None,
        };
        let verifier = match &client_ca {
            Some(client_ca) => Arc::clone(client_ca) as _,
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let own = SingleCertAndKey::from(own_certificate::load(tls, &provider)?);
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| FileError::new(&tls.cert, error))?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(Arc::new(own));
        config.max_fragment_size = tls.max_fragment_size.map(|size| size - CIPHER_OVERHEAD);
        if client_ca.is_some() {
            // A resumed session skips the verifier, and each one hands out tickets for the next.
            config.session_storage = Arc::new(NoServerSessionStorage {});
            config.send_tls13_tickets = 0;
        }
        let config = Arc::new(config);
        Ok(Self { config, client_ca })
    }
}

fn load_lists(tls: &Tls) -> Result<Option<RevocationLists>, FileError> {
    let (Some(crl), Some(client_ca)) = (&tls.crl, &tls.client_ca) else {
        return Ok(None);
    };
    RevocationLists::load(crl, &client_ca::read(client_ca)?).map(Some)
}

/// Reads any bytes as a certificate that signs itself, and as a revocation list.
#[cfg(any(test, fuzzing))]
pub(crate) fn fuzz_x509(der: &[u8]) {
    let now = rustls_pki_types::UnixTime::since_unix_epoch(std::time::Duration::from_secs(1 << 31));
    let mut lists = RevocationLists::default();
    let _ = lists.add(der, &[]);
    let _ = verify_issuer(der, der);
    if let Ok(certificate) = certificate::Certificate::parse(&der.into()) {
        let chain = [&certificate; 2];
        assert!(chain::verify(&chain, now).is_err() || certificate.is_valid_at(now));
        assert!(lists.check(&chain, now).is_err());
    }
}
