//! Verifying and backing up a data folder, even while a broker is changing it.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Position;
use super::damage::{Damage, Loss, is_blank};
use super::disk::{Capacity, Disk, File};
use super::entry::{Recovered, Row};
use super::error::{Error, Result};
use super::files::Files;
use super::format::{HEADER_LEN, Header, Name};
use super::index::{Index, Loaded};
use super::restore;
use super::segment::{Contents, Seen, Summary};
use super::state::{self, Changes, Cursor};
use super::survey::Survey;

const ATTEMPTS: usize = 1000;

/// What verification found.
#[derive(Debug, Default)]
pub struct Report {
    pub messages: u64,
    pub damage: Vec<Damage>,
    /// No fault: a crash leaves one, and a running broker may be in the middle of one.
    pub unfinished_write: Option<Damage>,
}

/// The log as of one moment. It holds all that was acknowledged before it was taken.
///
/// Files are only ever appended to, replaced whole or removed, so holding them open is enough.
pub struct Snapshot {
    pub(super) files: Files,
    survey: Survey,
}

impl Snapshot {
    pub fn take(disk: Arc<dyn Disk>) -> Result<Self> {
        let files = Files::new(Arc::new(Pinned::new(disk)?));
        let is_the_logs = |name: &Name| name.is_essential() || *name == Name::UnfinishedBackup;
        if !files.list()?.iter().any(is_the_logs) {
            return Err(Error::NotADataFolder(files.folder()));
        }
        let survey = Survey::take(&files)?;
        Ok(Self { files, survey })
    }

    /// The bytes that verifying or copying goes through.
    pub fn size(&self) -> u64 {
        self.parts().map(|(_, len)| len).sum()
    }

    pub(super) fn parts(&self) -> impl Iterator<Item = (Name, u64)> {
        let state = self.survey.state.iter().map(|it| (it.name(), it.len));
        state.chain(self.survey.segments.iter().flat_map(|segment| {
            let Summary { number, len, .. } = segment.summary;
            let index = (Name::Index(number), segment.summary.index_len);
            [(Name::Segment(number), len), index]
        }))
    }

    /// The same for a folder and for its copies, and for no other.
    pub fn folder_id(&self) -> u64 {
        self.survey.salt
    }

    pub fn has_checkpoint(&self) -> bool {
        !self.survey.state.is_empty()
    }

    /// Shows `visit` what recovery would, and changes nothing. False if any of that is lost.
    pub fn replay(&self, mut visit: impl FnMut(Recovered<'_>)) -> Result<bool> {
        let Self { files, survey } = self;
        let mut is_sound = survey.damage.iter().all(|it| it.loss == Loss::Header);
        let cursors = (survey.state.iter()).map(|&file| Cursor::open(files, survey.salt, file));
        state::merge(
            &mut cursors.collect::<Result<Vec<_>>>()?,
            &Changes::default(),
            |_, _| is_sound = false,
            |Row { table, key, value }| {
                visit(Recovered::Row { table, key, value });
                Ok(())
            },
        )?;
        let (start, mut end) = (survey.manifest.position, 1);
        for mut summary in survey.segments.iter().map(|it| it.summary) {
            let segment = summary.number;
            if segment < start.segment {
                continue;
            }
            let file = files.open(Name::Segment(segment))?;
            summary.first = summary.first.max(end);
            let contents = Contents::scan(&file, survey.salt, summary, |seen| {
                match seen {
                    Seen::Damage(_) => is_sound = false,
                    Seen::Record(_, Range { start: byte, .. })
                        if (Position { segment, byte }) < start => {}
                    Seen::Record(record, _) => {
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
    pub fn verify(&self, mut progress: impl FnMut(u64)) -> Result<Report> {
        let Self { files, survey } = self;
        let mut report = Report {
            damage: survey.damage.clone(),
            ..Report::default()
        };
        for &file in &survey.state {
            state::merge(
                &mut [Cursor::open(files, survey.salt, file)?],
                &Changes::default(),
                |_, damage| report.damage.push(damage),
                |_| Ok(()),
            )?;
            progress(file.len);
        }
        let mut end = 1;
        for segment in &survey.segments {
            let mut summary = segment.summary;
            summary.first = summary.first.max(end);
            end = self.verify_segment(summary, &mut report)?.end;
            self.verify_index(summary, &mut report)?;
            progress(summary.disk_bytes());
        }
        if let (Some(tail), Some(last)) = (&survey.tail, survey.segments.last()) {
            let file = files.open(Name::Segment(last.summary.number))?;
            let rest = tail.end..file.size()?;
            if !is_blank(&file, rest.clone())? {
                report.unfinished_write = Some(Damage::new(&file, rest, Loss::TornTail));
            }
        }
        Ok(report)
    }

    fn verify_segment(&self, expected: Summary, report: &mut Report) -> Result<Summary> {
        let file = self.files.open(Name::Segment(expected.number))?;
        let contents = Contents::scan(&file, self.survey.salt, expected, |seen| {
            if let Seen::Damage(damage) = seen {
                report.damage.push(damage);
            }
            Ok(())
        })?;
        report.messages += contents.summary.messages;
        Ok(contents.summary)
    }

    fn verify_index(&self, segment: Summary, report: &mut Report) -> Result<()> {
        let file = self.files.open(Name::Index(segment.number))?;
        let is_sound =
            match Index::load(file.clone(), self.survey.salt, segment.number, segment.len)? {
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
        // A disk mounted for the purpose has this.
        if names.iter().any(|name| name != "lost+found") {
            return Err(Error::NotEmpty(path));
        }
        let destination = Files::new(destination);
        destination.create(Name::UnfinishedBackup)?;
        destination.sync()?;
        destination.publish(Name::Format, &Header::bare(self.survey.salt).encode())?;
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
        // A copy of a copy is as old as that one.
        let copied_at = restore::copied_at(&self.files)?.unwrap_or(wall_ms);
        restore::mark_as_copy(&destination, self.survey.salt, copied_at)?;
        destination.remove(&Name::UnfinishedBackup)?;
        destination.sync()
    }
}

/// A folder's files, opened while its list of names stood still, as a disk that cannot be changed.
struct Pinned {
    disk: Arc<dyn Disk>,
    files: BTreeMap<String, Arc<dyn File>>,
}

impl Pinned {
    fn new(disk: Arc<dyn Disk>) -> Result<Self> {
        let folder = Files::new(disk.clone());
        let list = || {
            let mut names = folder.list()?;
            names.retain(|name| !matches!(name, Name::Draft(_) | Name::Reserve));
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

impl Disk for Pinned {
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
