//! When a node takes what has been erased out of NATS.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Runtime;
use crate::cluster::{DataFolder, EntryStream, ErasingNode, Fault};

/// The first node by rank does it, and each of the others steps in this much later than the one before.
const STEP_IN_AFTER: Duration = Duration::from_secs(150);
/// A snapshot by a node that is behind can undo the work, so the record of it is read this often.
const LOOK_INTERVAL: Duration = Duration::from_secs(10);
/// It copies the whole folder, so a node then rests for this many times as long, up to a limit. The
/// erasures of that time share the next copy.
const REST_FACTOR: u32 = 3;
const LONGEST_REST: Duration = Duration::from_secs(120);

#[derive(Default)]
pub(super) struct StreamErasure {
    /// The count of erasures that NATS was last found to lack, and since when it has lacked those.
    owed: Option<(u64, Instant)>,
    /// How many this node had wiped at its last look, and when the next is due all the same.
    looked: Option<(u64, Instant)>,
    rests_until: Option<Instant>,
}

impl StreamErasure {
    /// Does the work if it is due, and falls to the node of this rank.
    pub async fn tend(
        &mut self,
        runtime: &Runtime,
        stream: &EntryStream,
        folder: &Arc<DataFolder>,
        rank: u32,
    ) -> Result<(), Fault> {
        let (wiped, now) = (runtime.lock().core.wiped_erasures(), Instant::now());
        let is_known = (self.looked).is_some_and(|(count, due)| count == wiped && now < due);
        if wiped == 0 || is_known || self.rests_until.is_some_and(|until| now < until) {
            return Ok(());
        }
        let erased = stream.erased().await?;
        self.looked = Some((wiped, now + LOOK_INTERVAL));
        self.owed.take_if(|(count, _)| *count <= erased);
        if erased < wiped {
            let (_, since) = *self.owed.get_or_insert((wiped, now));
            if now >= since + STEP_IN_AFTER * rank {
                stream.erase(wiped, runtime, folder).await?;
                let rest = (now.elapsed() * REST_FACTOR).min(LONGEST_REST);
                self.rests_until = Some(Instant::now() + rest);
            }
        }
        Ok(())
    }
}

impl ErasingNode for Runtime {
    fn pad(&self, padding: &[u8]) {
        self.lock().core.pad_stream(padding);
    }

    fn applied_by_all(&self) -> u64 {
        self.lock().core.applied_by_all()
    }
}
