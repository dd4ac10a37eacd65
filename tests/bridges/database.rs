//! Debian's PostgreSQL in a temporary folder, on loopback. The benchmark uses it too.

use std::fs::{self, File};
use std::io::Write;
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;

/// The user `caddis` logs in with this over TCP. It may create tables in the database `postgres`.
pub const DATABASE_PASSWORD: &str = "pg-5ec4e7";
const START_TIME: Duration = Duration::from_secs(60);

/// Dropping it stops the server.
pub struct Database {
    pub address: SocketAddr,
    folder: TempDir,
    server: Option<Child>,
}

/// The folder of the newest release's programs, unless none is installed.
pub fn programs() -> Option<PathBuf> {
    let releases = fs::read_dir("/usr/lib/postgresql").ok()?.flatten();
    releases.map(|it| it.path().join("bin")).max()
}

/// The server refuses to run as root, so root runs it as the package's own user.
fn owner() -> Option<(u32, u32)> {
    let home = geteuid()
        .is_root()
        .then(|| fs::metadata("/var/lib/postgresql").unwrap())?;
    Some((home.uid(), home.gid()))
}

fn hand_over(path: &Path) {
    owner().inspect(|&(user, group)| chown(path, Some(user), Some(group)).unwrap());
}

impl Database {
    /// Its encoding is SQL_ASCII, as after a plain `initdb` with no locale.
    pub fn start() -> Self {
        // The system hands out none of these ports by itself, so one stays free while the server is down.
        let bind = |_| TcpListener::bind(("127.0.0.1", fastrand::u16(24_000..32_000))).ok();
        let address = (0..100).find_map(bind).unwrap().local_addr().unwrap();
        let (folder, server) = (tempfile::tempdir().unwrap(), None);
        let mut database = Self {
            address,
            folder,
            server,
        };
        hand_over(database.folder.path());
        let flags = "-D data -U postgres --no-sync --no-locale --auth-local=trust --auth-host=scram-sha-256";
        let made = database
            .command("initdb")
            .args(flags.split(' '))
            .output()
            .unwrap();
        assert!(made.status.success(), "{made:?}");
        database.restart();
        database.query(&format!("CREATE USER caddis PASSWORD '{DATABASE_PASSWORD}'; GRANT ALL ON SCHEMA public TO caddis"));
        database
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(programs().expect("PostgreSQL is installed").join(program));
        command.current_dir(self.folder.path()).env_clear();
        command
            .env("PGHOST", self.folder.path())
            .env("PGPORT", self.address.port().to_string());
        command
            .env("PGUSER", "postgres")
            .env("PGCLIENTENCODING", "UTF8");
        owner().inspect(|&(user, group)| _ = command.uid(user).gid(group));
        command
    }

    /// Writes a file that only the server may read into its data folder, and returns its path.
    pub fn add_file(&self, name: &str, content: &[u8]) -> PathBuf {
        let path = self.folder.path().join("data").join(name);
        fs::write(&path, content).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
        hand_over(&path);
        path
    }

    /// Starts the server, and returns once it has recovered.
    pub fn restart(&mut self) {
        let (log, started) = (self.folder.path().join("log"), Instant::now());
        loop {
            // A start fails until the processes of a server that was killed have noticed.
            if (self.server.as_mut()).is_none_or(|it| it.try_wait().unwrap().is_some()) {
                let mut server = self.command("postgres");
                server
                    .args(["-D", "data", "-h", "127.0.0.1", "-k"])
                    .arg(self.folder.path());
                self.server = Some(server.stderr(File::create(&log).unwrap()).spawn().unwrap());
            }
            if self
                .command("pg_isready")
                .output()
                .unwrap()
                .status
                .success()
            {
                return;
            }
            assert!(
                started.elapsed() < START_TIME,
                "{:?}",
                fs::read_to_string(&log)
            );
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    /// Kills the server and the processes that serve Caddis, with no chance to clean up.
    pub fn kill(&mut self) {
        let backends = self.query("SELECT pid FROM pg_stat_activity WHERE usename = 'caddis'");
        let mut server = self.server.take().expect("it is running");
        server.kill().unwrap();
        for backend in backends {
            // It may have ended by itself.
            let _ = kill_process(
                Pid::from_raw(backend.parse().unwrap()).unwrap(),
                Signal::KILL,
            );
        }
        server.wait().unwrap();
    }

    /// Runs statements as the superuser. Each row is a line, with `|` between its columns.
    #[track_caller]
    pub fn query(&self, sql: &str) -> Vec<String> {
        let mut psql = self.command("psql");
        psql.args(["-XAtq", "-v", "ON_ERROR_STOP=1"]);
        let mut psql = psql
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        psql.stdin
            .take()
            .unwrap()
            .write_all(sql.as_bytes())
            .unwrap();
        let output = psql.wait_with_output().unwrap();
        assert!(
            output.status.success(),
            "{sql}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout)
            .unwrap()
            .lines()
            .map(String::from)
            .collect()
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        if let Some(server) = &mut self.server {
            // Unlike a kill, this frees its shared memory. Both fail only if it has gone already.
            let _ = kill_process(Pid::from_child(server), Signal::QUIT);
            let _ = server.wait();
        }
    }
}
