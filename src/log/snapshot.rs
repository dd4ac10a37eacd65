//! Verifying and backing up a data folder, even while a broker is changing it.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::DiskPosition;
use super::changes::Changes;
use super::damage::{Damage, Loss, is_blank};
use super::disk::{Capacity, Disk, File};
use super::entry::{Recovered, Row};
use super::error::{Error, Result};
use super::files::Files;
use super::format::{FileHeader, FileName, HEADER_LEN};
use super::index::{Index, Loaded};
use super::inventory::Inventory;
use super::restore;
use super::segment::{ScanItem, SegmentContents, Summary};
use super::state::{self, RowReader};

const ATTEMPTS: usize = 1000;

/// What verification found.
#[derive(Debug, Default)]
pub struct Verification {
    pub messages: u64,
    pub damage: Vec<Damage>,
    /// A write that never finished. It is no fault: a crash or a running broker can leave one.
    pub unfinished_write: Option<Damage>,
}

/// The log as of one moment. It holds all that was acknowledged before it was taken.
///
/// Files are only ever appended to, replaced whole or removed, so holding them open is enough.
pub struct Snapshot {
    pub(super) files: Files,
    inventory: Inventory,
}

impl Snapshot {
    pub fn take(disk: Arc<dyn Disk>) -> Result<Self> {
        let files = Files::new(Arc::new(FrozenDisk::new(disk)?));
        let is_the_logs =
            |name: &FileName| name.is_essential() || *name == FileName::UnfinishedBackup;
        if !files.list()?.iter().any(is_the_logs) {
            return Err(Error::NotADataFolder(files.folder()));
        }
        let inventory = Inventory::take(&files)?;
        Ok(Self { files, inventory })
    }

    /// The bytes that verifying or copying goes through.
    pub fn size(&self) -> u64 {
        self.parts().map(|(_, len)| len).sum()
    }

    pub(super) fn parts(&self) -> impl Iterator<Item = (FileName, u64)> {
        let state = self.inventory.state.iter().map(|it| (it.name(), it.len));
        state.chain(self.inventory.segments.iter().flat_map(|segment| {
            let Summary { number, len, .. } = segment.summary;
            let index = (FileName::Index(number), segment.summary.index_len);
            [(FileName::Segment(number), len), index]
        }))
    }

    /// An id that a folder shares with its copies, and with no other folder.
    pub fn folder_id(&self) -> u64 {
        self.inventory.salt
    }

    pub fn has_checkpoint(&self) -> bool {
        !self.inventory.state.is_empty()
    }

    /// Shows `visit` what recovery would, and changes nothing. Returns false if any of it is lost.
    pub fn replay(&self, mut visit: impl FnMut(Recovered<'_>)) -> Result<bool> {
        let Self { files, inventory } = self;
        let mut is_sound = inventory.damage.iter().all(|it| it.loss == Loss::Header);
        let cursors =
            (inventory.state.iter()).map(|&file| RowReader::open(files, inventory.salt, file));
        state::merge(
            &mut cursors.collect::<Result<Vec<_>>>()?,
            &Changes::default(),
            |_, _| is_sound = false,
            |Row { table, key, value }| {
                visit(Recovered::Row { table, key, value });
                Ok(())
            },
        )?;
        let (start, mut end) = (inventory.manifest.position, 1);
        for mut summary in inventory.segments.iter().map(|it| it.summary) {
            let segment = summary.number;
            if segment < start.segment {
                continue;
            }
            let file = files.open(FileName::Segment(segment))?;
            summary.first = summary.first.max(end);
            let contents = SegmentContents::scan(&file, inventory.salt, summary, |seen| {
                match seen {
                    ScanItem::Damage(_) => is_sound = false,
                    ScanItem::Record(_, Range { start: byte, .. })
                        if (DiskPosition { segment, byte }) < start => {}
                    ScanItem::Record(record, _) => {
                        let mut entries = record.entries();
                        while let Some(entry) = entries.read().map_err(|_| file.unreadable())? {
                            let recovered = entry.recovered().map_err(|_| file.unreadable())?;
                            recovered.into_iter().for_each(&mut visit);
                        }
                    }
                }
                Ok(())
            })?;
            end = contents.summary.end;
        }
        Ok(is_sound)
    }

    /// Checks every checksum, and tells `progress` of each further number of bytes done.
    pub fn verify(&self, mut progress: impl FnMut(u64)) -> Result<Verification> {
        let Self { files, inventory } = self;
        let mut report = Verification {
            damage: inventory.damage.clone(),
            ..Verification::default()
        };
        for &file in &inventory.state {
            state::merge(
                &mut [RowReader::open(files, inventory.salt, file)?],
                &Changes::default(),
                |_, damage| report.damage.push(damage),
                |_| Ok(()),
            )?;
            progress(file.len);
        }
        let mut end = 1;
        for segment in &inventory.segments {
            let mut summary = segment.summary;
            summary.first = summary.first.max(end);
            end = self.verify_segment(summary, &mut report)?.end;
            self.verify_index(summary, &mut report)?;
            progress(summary.disk_bytes());
        }
        if let (Some(tail), Some(last)) = (&inventory.tail, inventory.segments.last()) {
            let file = files.open(FileName::Segment(last.summary.number))?;
            let rest = tail.end..file.size()?;
            if !is_blank(&file, rest.clone())? {
                report.unfinished_write = Some(Damage::new(&file, rest, Loss::TornTail));
            }
        }
        Ok(report)
    }

    fn verify_segment(&self, expected: Summary, report: &mut Verification) -> Result<Summary> {
        let file = self.files.open(FileName::Segment(expected.number))?;
        let contents = SegmentContents::scan(&file, self.inventory.salt, expected, |seen| {
            if let ScanItem::Damage(damage) = seen {
                report.damage.push(damage);
            }
            Ok(())
        })?;
        report.messages += contents.summary.messages;
        Ok(contents.summary)
    }

    fn verify_index(&self, segment: Summary, report: &mut Verification) -> Result<()> {
        let file = self.files.open(FileName::Index(segment.number))?;
        let is_sound = match Index::load(
            file.clone(),
            self.inventory.salt,
            segment.number,
            segment.len,
        )? {
            Loaded::Sound(index) => index.is_sound()?,
            Loaded::Absent => true,
            Loaded::Damaged => false,
        };
        if !is_sound {
            let bytes = 0..segment.index_len.max(HEADER_LEN);
            report.damage.push(Damage::new(&file, bytes, Loss::Index));
        }
        Ok(())
    }

    /// Copies the log into an empty folder, which no broker opens until all of it is on disk.
    /// `wall_ms` is a time at which the snapshot had yet to be taken.
    pub fn copy(
        &self,
        destination: Arc<dyn Disk>,
        wall_ms: u64,
        mut progress: impl FnMut(u64),
    ) -> Result<()> {
        let path = PathBuf::from(destination.path());
        let names = destination.list();
        let names = names.map_err(|cause| Error::io("list", path.clone(), cause))?;
        // A disk that was mounted for the backup has a `lost+found` folder.
        if names.iter().any(|name| name != "lost+found") {
            return Err(Error::NotEmpty(path));
        }
        let destination = Files::new(destination);
        destination.create(FileName::UnfinishedBackup)?;
        destination.sync()?;
        destination.publish(
            FileName::Format,
            &FileHeader::bare(self.inventory.salt).encode(),
        )?;
        for (name, len) in self.parts() {
            let source = self.files.open(name.clone())?;
            if source.exists() {
                let copy = destination.create(name)?;
                source.read_pieces(0..len, |position, piece| {
                    progress(piece.len() as u64);
                    copy.write(position, piece)
                })?;
                copy.sync()?;
            }
        }
        // A copy of a copy keeps the time of the first copy.
        let copied_at = restore::copied_at(&self.files)?.unwrap_or(wall_ms);
        restore::mark_as_copy(&destination, self.inventory.salt, copied_at)?;
        destination.remove(&FileName::UnfinishedBackup)?;
        destination.sync()
    }
}

/// A read-only disk of a folder's files, all opened while its list of names did not change.
struct FrozenDisk {
    disk: Arc<dyn Disk>,
    files: BTreeMap<String, Arc<dyn File>>,
}

impl FrozenDisk {
    fn new(disk: Arc<dyn Disk>) -> Result<Self> {
        let folder = Files::new(disk.clone());
        let list = || {
            let mut names = folder.list()?;
            names.retain(|name| !matches!(name, FileName::Draft(_) | FileName::Reserve));
            Ok::<_, Error>(names)
        };
        for _ in 0..ATTEMPTS {
            let names = list()?;
            let mut files = BTreeMap::new();
            for name in &names {
                match disk.open(&name.to_string()) {
                    Ok(file) => drop(files.insert(name.to_string(), file)),
                    Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
                    Err(cause) => return Err(Error::io("open", folder.path(name), cause)),
                }
            }
            if list()? == names {
                return Ok(Self { disk, files });
            }
        }
        Err(Error::Unsettled(folder.folder()))
    }
}

fn read_only<T>() -> io::Result<T> {
    Err(io::ErrorKind::ReadOnlyFilesystem.into())
}

impl Disk for FrozenDisk {
    fn path(&self) -> &Path {
        self.disk.path()
    }

    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.files.keys().cloned().collect())
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        let file = self.files.get(name).cloned();
        file.ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    fn create(&self, _: &str) -> io::Result<Arc<dyn File>> {
        read_only()
    }

    fn rename(&self, _: &str, _: &str) -> io::Result<()> {
        read_only()
    }

    fn remove(&self, _: &str) -> io::Result<()> {
        read_only()
    }

    fn sync(&self) -> io::Result<()> {
        read_only()
    }

    fn capacity(&self) -> io::Result<Capacity> {
        self.disk.capacity()
    }
}
