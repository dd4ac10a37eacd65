//! Whether a chain of certificates holds, by the rules of RFC 5280 as OpenSSL applies them.
//!
//! webpki's own check is for the web. It refuses clients' certificates that fleets are full of,
//! those of X.509 v1 and those marked `CA:TRUE`, and it ignores a root's dates and limits.

use rustls_pki_types::UnixTime;

use super::certificate::Certificate;
use super::name_constraints;
use super::signature::verify_issuer;

/// Checks a chain that runs from a client's certificate to a trusted one. Each of the others must
/// be known to be a CA. The error is for the log.
pub(super) fn verify(chain: &[&Certificate], now: UnixTime) -> Result<(), String> {
    // Starting at the trusted end, a stranger's chain fails at the first signature that it forged.
    for (depth, link) in chain.iter().enumerate().rev() {
        let name = &link.name;
        if let Some(issuer) = chain.get(depth + 1) {
            verify_issuer(&link.der, &issuer.key).map_err(|fault| {
                format!("the signature of {:?} on {name:?} {fault}", issuer.name)
            })?;
        }
        if !link.is_valid_at(now) {
            let (from, until) = (link.validity.not_before, link.validity.not_after);
            return Err(format!(
                "{name:?} has expired or is not yet valid: it runs from {from} to {until}"
            ));
        }
        let intermediates = chain[..depth].iter().skip(1);
        if intermediates.filter(|ca| !ca.is_self_issued()).count() > link.max_path_len {
            let most = link.max_path_len;
            return Err(format!(
                "the chain has more intermediates than the CA {name:?} allows (pathlen:{most})"
            ));
        }
    }
    name_constraints::verify(chain, now)
}
