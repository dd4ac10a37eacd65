//! A listener's current revocation lists, and the open connections that a new one may close.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Context;

use futures_util::task::AtomicWaker;
use parking_lot::{Mutex, RwLock};
use slab::Slab;

use super::certificate::{Certificate, CertificateId};
use super::crl::RevocationLists;

pub(super) struct Revocations {
    pub lists: RwLock<RevocationLists>,
    open: Mutex<Slab<Arc<OpenChain>>>,
}

/// The certificates that one open connection rests on.
struct OpenChain {
    ids: Vec<CertificateId>,
    is_revoked: AtomicBool,
    task: AtomicWaker,
}

/// Tells a connection when its chain is revoked.
pub(in crate::net) struct RevocationWatch {
    revocations: Arc<Revocations>,
    chain: Arc<OpenChain>,
    index: usize,
}

impl Revocations {
    pub fn new(lists: RevocationLists) -> Self {
        Self {
            lists: RwLock::new(lists),
            open: Mutex::default(),
        }
    }

    /// Puts new lists in force, for open connections too.
    pub fn replace(&self, lists: RevocationLists) {
        let _old = std::mem::replace(&mut *self.lists.write(), lists);
        let open = Vec::from_iter(self.open.lock().iter().map(|(_, it)| Arc::clone(it)));
        let lists = self.lists.read();
        open.iter().for_each(|chain| chain.judge(&lists));
    }

    pub fn watch(self: &Arc<Self>, chain: &[&Certificate]) -> RevocationWatch {
        let chain = Arc::new(OpenChain {
            ids: chain.iter().map(|link| link.id.clone()).collect(),
            is_revoked: AtomicBool::new(false),
            task: AtomicWaker::new(),
        });
        let index = self.open.lock().insert(Arc::clone(&chain));
        // The lists may have been replaced since the handshake consulted them.
        chain.judge(&self.lists.read());
        RevocationWatch {
            revocations: Arc::clone(self),
            chain,
            index,
        }
    }
}

impl OpenChain {
    fn judge(&self, lists: &RevocationLists) {
        if self.ids.iter().any(|id| lists.revokes(id)) {
            self.is_revoked.store(true, Ordering::Release);
            self.task.wake();
        }
    }
}

impl RevocationWatch {
    /// Fails if the chain is revoked. Otherwise the task is woken when it is.
    pub fn check(&self, context: &Context<'_>) -> io::Result<()> {
        self.chain.task.register(context.waker());
        if self.chain.is_revoked.load(Ordering::Acquire) {
            let cause = "its certificate has been revoked (tls.crl)";
            return Err(io::Error::new(ErrorKind::InvalidData, cause));
        }
        Ok(())
    }
}

impl Drop for RevocationWatch {
    fn drop(&mut self) {
        self.revocations.open.lock().remove(self.index);
    }
}
