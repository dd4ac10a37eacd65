//! A disk in memory that does the worst that `docs/maintainers/format.md` allows a real one.
//!
//! When the power goes, each unsynced write is kept, lost or torn at sector boundaries regardless
//! of the others, a file that grew may hold junk, and each unsynced change of name may be forgotten.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::disk::{Capacity, Disk, File};

const SECTOR: usize = 512;

/// Syncs that report success and do nothing, to show that a test notices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Skip {
    FileSyncs,
    FolderSyncs,
}

/// A simulated disk. Its clones share the same contents.
#[derive(Clone)]
pub struct SimDisk(Arc<Mutex<Machine>>);

struct Machine {
    rng: fastrand::Rng,
    names: BTreeMap<String, Inode>,
    synced_names: BTreeMap<String, Inode>,
    unsynced_renames: Vec<Rename>,
    capacity: u64,
    /// The alignment that direct I/O needs, if the disk has it.
    direct_sector: Option<u64>,
    /// The number of restarts. A file that was opened before a restart fails after it.
    boot: u64,
    changes_left: Option<u64>,
    is_off: bool,
    fails_next_sync: bool,
    skips: Option<Skip>,
    bytes_read: u64,
    bytes_written: u64,
}

/// A change of name. A creation has no `from`, and a removal has no `to`.
struct Rename {
    from: Option<String>,
    to: Option<(String, Inode)>,
}

impl Rename {
    fn apply(&self, names: &mut BTreeMap<String, Inode>) {
        if let Some(from) = &self.from {
            names.remove(from);
        }
        names.extend(self.to.clone());
    }
}

type Inode = Arc<Mutex<Bytes>>;

#[derive(Default)]
struct Bytes {
    visible: Vec<u8>,
    synced: Vec<u8>,
    unsynced: Vec<DiskChange>,
    is_unreadable: bool,
    /// What reads find in place of `visible`, until the cache is dropped.
    stale: Option<Vec<u8>>,
}

enum DiskChange {
    Write(usize, Vec<u8>),
    SetLen(usize),
}

impl DiskChange {
    fn apply(&self, bytes: &mut Vec<u8>) {
        let grow = |bytes: &mut Vec<u8>, len: usize| {
            bytes.extend_from_slice(&vec![0; len.saturating_sub(bytes.len())]);
        };
        match self {
            Self::Write(position, new) => {
                grow(bytes, position + new.len());
                bytes[*position..][..new.len()].copy_from_slice(new);
            }
            Self::SetLen(len) => {
                grow(bytes, *len);
                bytes.truncate(*len);
            }
        }
    }
}

impl Bytes {
    fn change(&mut self, change: DiskChange) {
        change.apply(&mut self.visible);
        self.unsynced.push(change);
    }

    fn lose_power(&mut self, rng: &mut fastrand::Rng) {
        let survival = [0.0, 0.5, 0.9, 1.0][rng.usize(..4)];
        if rng.bool() {
            let mut grown = vec![0; self.visible.len().saturating_sub(self.synced.len())];
            if rng.bool() {
                rng.fill(&mut grown);
            }
            self.synced.append(&mut grown);
        }
        for change in std::mem::take(&mut self.unsynced) {
            let DiskChange::Write(mut position, bytes) = change else {
                if rng.f64() < survival {
                    change.apply(&mut self.synced);
                }
                continue;
            };
            let (first, rest) = bytes.split_at(bytes.len().min(SECTOR - position % SECTOR));
            for sector in [first].into_iter().chain(rest.chunks(SECTOR)) {
                if rng.f64() < survival {
                    DiskChange::Write(position, sector.to_vec()).apply(&mut self.synced);
                }
                position += sector.len();
            }
        }
        self.visible = self.synced.clone();
    }
}

impl SimDisk {
    /// Seeds take turns: 0 has no direct I/O, 1 has it with small sectors, and 2 with large ones.
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(Machine {
            rng: fastrand::Rng::with_seed(seed),
            names: BTreeMap::new(),
            synced_names: BTreeMap::new(),
            unsynced_renames: Vec::new(),
            capacity: 1 << 40,
            direct_sector: [None, Some(512), Some(4096)][(seed % 3) as usize],
            boot: 0,
            changes_left: None,
            is_off: false,
            fails_next_sync: false,
            skips: None,
            bytes_read: 0,
            bytes_written: 0,
        })))
    }

    /// This disk in the form that [`open`](super::open) takes.
    pub fn disk(&self) -> Arc<dyn Disk> {
        Arc::new(self.clone())
    }

    /// Lets this many more writes, syncs and changes of name through. Then every call fails until
    /// [`SimDisk::power_cycle`] or [`SimDisk::restart_process`] decides what kind of crash it was.
    pub fn crash_after(&self, changes: u64) {
        self.0.lock().changes_left = Some(changes);
    }

    pub fn has_crashed(&self) -> bool {
        self.0.lock().is_off
    }

    /// Simulates `kill -9`: nothing is lost yet, but what was unsynced stays unsynced.
    pub fn restart_process(&self) {
        let mut machine = self.0.lock();
        machine.boot += 1;
        (machine.changes_left, machine.is_off) = (None, false);
    }

    /// Cuts the power, if it is not out yet, and brings it back.
    pub fn power_cycle(&self) {
        self.restart_process();
        let machine = &mut *self.0.lock();
        for rename in std::mem::take(&mut machine.unsynced_renames) {
            if machine.rng.bool() {
                rename.apply(&mut machine.synced_names);
            }
        }
        machine.names.clear();
        for (name, inode) in &mut machine.synced_names {
            let mut bytes = inode.lock();
            bytes.lose_power(&mut machine.rng);
            let copy = Bytes {
                visible: bytes.visible.clone(),
                synced: bytes.synced.clone(),
                ..Bytes::default()
            };
            drop(bytes);
            *inode = Arc::new(Mutex::new(copy));
            machine.names.insert(name.clone(), inode.clone());
        }
    }

    pub fn set_capacity(&self, bytes: u64) {
        self.0.lock().capacity = bytes;
    }

    /// Fails the next sync. As on Linux, its data stays readable but is never written.
    pub fn fail_next_sync(&self) {
        self.0.lock().fails_next_sync = true;
    }

    pub fn skip(&self, syncs: Option<Skip>) {
        self.0.lock().skips = syncs;
    }

    pub fn used(&self) -> u64 {
        self.0.lock().used()
    }

    pub fn bytes_read(&self) -> u64 {
        self.0.lock().bytes_read
    }

    pub fn bytes_written(&self) -> u64 {
        self.0.lock().bytes_written
    }

    pub fn files(&self) -> BTreeMap<String, Vec<u8>> {
        let machine = self.0.lock();
        let names = machine.names.iter();
        (names.map(|(name, inode)| (name.clone(), inode.lock().visible.clone()))).collect()
    }

    /// Damages a file for good.
    pub fn edit(&self, name: &str, edit: impl FnOnce(&mut Vec<u8>)) {
        let machine = self.0.lock();
        let mut bytes = machine.names[name].lock();
        edit(&mut bytes.visible);
        bytes.synced = bytes.visible.clone();
        bytes.unsynced.clear();
    }

    /// Fails every read of a file, until the next power cycle.
    pub fn fail_reads(&self, name: &str) {
        self.0.lock().names[name].lock().is_unreadable = true;
    }

    /// Has reads find a file as it is now, whatever is written, until its cache is dropped.
    pub fn freeze_cache(&self, name: &str) {
        let machine = self.0.lock();
        let mut bytes = machine.names[name].lock();
        bytes.stale = Some(bytes.visible.clone());
    }

    fn running(&self) -> io::Result<MutexGuard<'_, Machine>> {
        let machine = self.0.lock();
        if machine.is_off {
            return Err(io::Error::other("the machine is down"));
        }
        Ok(machine)
    }

    fn handle(&self, machine: &Machine, inode: Inode, alignment: u64) -> Arc<dyn File> {
        Arc::new(SimFile {
            disk: self.clone(),
            boot: machine.boot,
            inode,
            alignment,
        })
    }
}

impl Machine {
    fn used(&self) -> u64 {
        let lens = self.names.values().map(|it| it.lock().visible.len());
        lens.sum::<usize>() as u64
    }

    fn count_change(&mut self) -> io::Result<()> {
        match &mut self.changes_left {
            Some(0) => self.is_off = true,
            Some(left) => *left -= 1,
            None => {}
        }
        if self.is_off {
            return Err(io::Error::other("the machine is down"));
        }
        Ok(())
    }

    fn inode(&self, name: &str) -> io::Result<Inode> {
        let inode = self.names.get(name).cloned();
        inode.ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    fn rename(&mut self, from: Option<&str>, to: Option<(&str, Inode)>) -> io::Result<()> {
        self.count_change()?;
        let rename = Rename {
            from: from.map(String::from),
            to: to.map(|(name, inode)| (name.into(), inode)),
        };
        rename.apply(&mut self.names);
        self.unsynced_renames.push(rename);
        Ok(())
    }
}

impl Disk for SimDisk {
    fn path(&self) -> &Path {
        Path::new("simulated")
    }

    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.running()?.names.keys().cloned().collect())
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        let machine = self.running()?;
        Ok(self.handle(&machine, machine.inode(name)?, 1))
    }

    fn open_direct(&self, name: &str) -> Option<(Arc<dyn File>, u64)> {
        let machine = self.running().ok()?;
        let (inode, sector) = (machine.inode(name).ok()?, machine.direct_sector?);
        Some((self.handle(&machine, inode, sector), sector))
    }

    fn create(&self, name: &str) -> io::Result<Arc<dyn File>> {
        let (mut machine, inode) = (self.running()?, Inode::default());
        machine.rename(None, Some((name, inode.clone())))?;
        Ok(self.handle(&machine, inode, 1))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut machine = self.running()?;
        let inode = machine.inode(from)?;
        machine.rename(Some(from), Some((to, inode)))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let mut machine = self.running()?;
        machine.inode(name)?;
        machine.rename(Some(name), None)
    }

    fn sync(&self) -> io::Result<()> {
        let mut machine = self.running()?;
        machine.count_change()?;
        if std::mem::take(&mut machine.fails_next_sync) {
            return Err(io::Error::other("the sync failed"));
        }
        if machine.skips != Some(Skip::FolderSyncs) {
            machine.synced_names = machine.names.clone();
            machine.unsynced_renames.clear();
        }
        Ok(())
    }

    fn capacity(&self) -> io::Result<Capacity> {
        let machine = self.running()?;
        Ok(Capacity {
            free: machine.capacity.saturating_sub(machine.used()),
            total: machine.capacity,
        })
    }

    fn random(&self) -> u64 {
        self.0.lock().rng.u64(..)
    }
}

struct SimFile {
    disk: SimDisk,
    boot: u64,
    inode: Inode,
    /// What the position, length and address of each write must be a multiple of.
    alignment: u64,
}

impl SimFile {
    fn machine(&self) -> io::Result<MutexGuard<'_, Machine>> {
        let machine = self.disk.running()?;
        if machine.boot != self.boot {
            return Err(io::Error::other("the file was opened before the restart"));
        }
        Ok(machine)
    }
}

impl File for SimFile {
    fn size(&self) -> io::Result<u64> {
        let _machine = self.machine()?;
        Ok(self.inode.lock().visible.len() as u64)
    }

    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<usize> {
        let mut machine = self.machine()?;
        let bytes = self.inode.lock();
        if bytes.is_unreadable {
            return Err(io::Error::other("a bad sector"));
        }
        let cached = bytes.stale.as_ref().unwrap_or(&bytes.visible);
        let rest = cached.get(position as usize..).unwrap_or_default();
        let len = rest.len().min(buffer.len());
        buffer[..len].copy_from_slice(&rest[..len]);
        machine.bytes_read += len as u64;
        Ok(len)
    }

    fn write_at(&self, new: &[u8], position: u64) -> io::Result<()> {
        let numbers = [position, new.len() as u64, new.as_ptr().addr() as u64];
        assert!(numbers.iter().all(|it| it.is_multiple_of(self.alignment)));
        let mut machine = self.machine()?;
        machine.count_change()?;
        let free = machine.capacity.saturating_sub(machine.used());
        let mut bytes = self.inode.lock();
        let disk_space = (bytes.visible.len() as u64 + free).saturating_sub(position);
        let len = (new.len() as u64).min(disk_space) as usize;
        if len > 0 {
            bytes.change(DiskChange::Write(position as usize, new[..len].to_vec()));
        }
        machine.bytes_written += len as u64;
        if len < new.len() {
            return Err(io::ErrorKind::StorageFull.into());
        }
        Ok(())
    }

    fn set_len(&self, len: u64) -> io::Result<()> {
        let mut machine = self.machine()?;
        machine.count_change()?;
        self.inode.lock().change(DiskChange::SetLen(len as usize));
        Ok(())
    }

    fn allocate(&self, len: u64) -> io::Result<()> {
        if self.disk.capacity()?.free < len {
            return Err(io::ErrorKind::StorageFull.into());
        }
        self.set_len(len)
    }

    fn sync(&self) -> io::Result<()> {
        let mut machine = self.machine()?;
        machine.count_change()?;
        let bytes = &mut *self.inode.lock();
        if std::mem::take(&mut machine.fails_next_sync) {
            bytes
                .unsynced
                .retain(|it| matches!(it, DiskChange::SetLen(_)));
            return Err(io::Error::other("the sync failed"));
        }
        if machine.skips != Some(Skip::FileSyncs) {
            for change in bytes.unsynced.drain(..) {
                change.apply(&mut bytes.synced);
            }
        }
        Ok(())
    }

    fn uncache(&self, _: std::ops::Range<u64>) {
        self.inode.lock().stale = None;
    }
}
