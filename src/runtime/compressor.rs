//! The thread that compresses finished segments while nothing else wants its core.

use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::{Builder, Scope};

use crate::log::{Compactor, Compression, Error};

/// The compactor's end of the thread, which ends when this is dropped.
pub(super) struct CompressorThread {
    work: Sender<Compression>,
    done: Receiver<Compression>,
    is_busy: bool,
}

impl CompressorThread {
    pub fn spawn<'scope>(scope: &'scope Scope<'scope, '_>) -> Self {
        let ((work, waiting), (finished, done)) = (mpsc::channel::<Compression>(), mpsc::channel());
        let thread = Builder::new().name("caddis-compress".into());
        let spawned = thread.spawn_scoped(scope, move || {
            super::scheduling::run_only_when_idle();
            for mut compression in waiting {
                compression.run();
                let _is_stopping = finished.send(compression);
            }
        });
        if let Err(cause) = spawned {
            tracing::error!(%cause, "cannot start a thread, so history is not compressed");
        }
        Self {
            work,
            done,
            is_busy: false,
        }
    }

    /// Takes back a segment that is done, and hands over the next.
    pub fn tend(&mut self, compactor: &mut Compactor) -> Result<(), Error> {
        match self.done.try_recv() {
            Ok(compression) => _ = compactor.finish_compression(compression)?,
            Err(TryRecvError::Empty) if !self.is_busy => {}
            Err(_) => return Ok(()),
        }
        let next = compactor.next_compression()?;
        self.is_busy = next.is_some_and(|it| self.work.send(it).is_ok());
        Ok(())
    }
}
