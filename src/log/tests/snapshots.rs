//! Tests of backups, and of the real folder.

use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use super::*;

#[test]
fn a_backup_holds_its_moment_however_the_log_moves_on() {
    let mut log = Log::new(history_of(64 * KIB));
    log.fill("t", 1000);
    log.put("key", b"before");
    log.checkpoint([3]);
    let start_offset = log.journal.history_start();
    let end = log.fill("t", 25).end;
    let snapshot = Snapshot::take(log.disk.disk()).unwrap();
    log.fill("t", 1000);
    log.put("key", b"after");
    log.checkpoint([]);

    let (copy, mut done) = (SimDisk::new(2), 0);
    snapshot
        .copy(copy.disk(), START_MS, |bytes| done += bytes)
        .unwrap();
    assert_eq!(done, snapshot.size());
    copy.power_cycle();
    let restored = Log::open(&copy, log.options, log.now).unwrap();
    assert_eq!(restored.rows[&b"key"[..]], b"before");
    assert_eq!(restored.fetch([3]).offsets(), [3]);
    let replay = restored.replay("#", start_offset);
    assert_eq!(replay.offsets(), Vec::from_iter(start_offset..end));
    assert_eq!(restored.verify().damage, []);
}

#[test]
fn a_backup_that_was_cut_short_never_opens_as_if_whole() {
    let mut log = Log::new(history_of(64 * KIB));
    log.fill("t", 200);
    let snapshot = Snapshot::take(log.disk.disk()).unwrap();
    for changes in 0.. {
        let copy = SimDisk::new(changes);
        copy.crash_after(changes);
        let is_complete = snapshot.copy(copy.disk(), START_MS, |_| {}).is_ok();
        copy.power_cycle();
        let is_empty = copy.files().is_empty();
        match Log::open(&copy, log.options, log.now) {
            Ok(restored) => assert!(is_empty || restored.replayed.len() == 200),
            Err(error) => assert!(!is_complete && matches!(error, Error::UnfinishedBackup(_))),
        }
        if is_complete {
            break;
        }
    }
}

#[test]
fn an_import_that_a_power_cut_ends_never_opens_and_goes_on_where_it_was() {
    let mut log = Log::new(history_of(64 * KIB));
    log.fill("t", 200);
    let files = Snapshot::take(log.disk.disk()).unwrap().files().unwrap();
    let whole = |file: &SnapshotFile| (file.name.clone(), file.read(0, usize::MAX).ok());
    // Returns how many files it had to write.
    let import = |to: &SimDisk| -> std::result::Result<usize, TransferError> {
        let mut lacking = std::collections::BTreeSet::from_iter(files.iter().map(whole));
        let import = Import::begin(to.disk(), |file| lacking.remove(&whole(file)))?;
        for (name, bytes) in &lacking {
            let mut file = import.create(name)?;
            file.append(bytes.as_ref().unwrap())?;
            file.finish()?;
        }
        import.finish()?;
        Ok(lacking.len())
    };
    let mut fewest = files.len();
    for changes in 0.. {
        let copy = SimDisk::new(changes);
        copy.crash_after(changes);
        if import(&copy).is_ok() {
            break;
        }
        copy.power_cycle();
        match Snapshot::take(copy.disk()) {
            Ok(found) => {
                assert!((found.files().unwrap().iter().map(whole)).eq(files.iter().map(whole)))
            }
            Err(error) => assert!(matches!(
                error,
                Error::UnfinishedBackup(_) | Error::NotADataFolder(_)
            )),
        }
        fewest = fewest.min(import(&copy).unwrap());
        copy.power_cycle();
        assert_eq!(
            Log::open(&copy, log.options, log.now)
                .unwrap()
                .replayed
                .len(),
            200
        );
    }
    assert!(fewest < files.len());
}

#[test]
fn a_real_folder_is_private_and_has_one_writer() {
    let parent = tempfile::tempdir().unwrap();
    let path = parent.path().join("new/data");
    let folder = Arc::new(Folder::open(&path).unwrap());
    let opened = open(folder, history_of(8 * MIB), START_MS, |_| Ok(())).unwrap();
    let files = path.read_dir().unwrap().map(|entry| entry.unwrap().path());
    for path in files.chain([path.clone()]) {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0);
    }
    assert!(matches!(Folder::open(&path), Err(Error::Locked(_))));
    assert!(Snapshot::take(Arc::new(Folder::inspect(&path).unwrap())).is_ok());
    drop(opened);
}
