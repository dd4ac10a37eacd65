//! Reads commands out of the manual, and runs them as a reader would.

use std::env;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use rustix::process::{Pid, Signal, kill_process_group};

use super::{Broker, PATIENCE, binary};

/// The fenced blocks in this language.
pub fn blocks<'a>(page: &'a str, language: &str) -> impl Iterator<Item = &'a str> {
    let fenced = page.split("```").skip(1).step_by(2);
    fenced.filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

/// The first fenced block in this language under a heading.
#[track_caller]
pub fn block<'a>(page: &'a str, heading: &str, language: &str) -> &'a str {
    let (_, section) = page.split_once(&format!("# {heading}\n")).unwrap();
    blocks(section, language).next().unwrap()
}

/// Bash, with the binary on its path, and a folder that is also its home.
pub struct Shell {
    folder: PathBuf,
    replacements: Vec<(String, String)>,
    url: String,
}

impl Shell {
    /// For commands that need no broker.
    pub fn within(folder: &Path) -> Self {
        Self {
            folder: folder.into(),
            replacements: Vec::new(),
            url: "none://".into(),
        }
    }

    /// Commands reach this broker in place of one on the default ports.
    pub fn against(broker: &Broker) -> Self {
        let mut shell = Self::within(&broker.path(""))
            .replacing("localhost:8083", &broker.address("http").to_string());
        shell.url = broker.url("mqtt");
        let port = broker.address("mqtt").port();
        for program in ["mosquitto_pub", "mosquitto_sub", "mosquitto_rr"] {
            shell = shell.replacing(program, &format!("{program} -h 127.0.0.1 -p {port}"));
        }
        shell
    }

    pub fn replacing(mut self, text: &str, with: &str) -> Self {
        self.replacements.push((text.into(), with.into()));
        self
    }

    /// Standard output of commands that must all succeed.
    #[track_caller]
    pub fn run(&self, commands: &str) -> String {
        self.start(commands).output()
    }

    pub fn start(&self, commands: &str) -> Script {
        let edit = |script: String, (text, with): &(String, String)| script.replace(text, with);
        let script = self.replacements.iter().fold(commands.to_owned(), edit);
        let binaries = binary().with_file_name("");
        let path = format!("{}:{}", binaries.display(), env::var("PATH").unwrap());
        let bash = Command::new("bash")
            .args(["-euo", "pipefail", "-c", &script])
            .current_dir(&self.folder)
            .env_clear()
            .env("PATH", path)
            .env("HOME", &self.folder)
            .env("CADDIS_URL", &self.url)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0)
            .spawn()
            .unwrap();
        let group = Pid::from_child(&bash);
        let (sender, ended) = mpsc::channel();
        thread::spawn(move || sender.send(bash.wait_with_output().unwrap()));
        Script {
            script,
            group,
            ended,
        }
    }
}

pub struct Script {
    script: String,
    group: Pid,
    ended: Receiver<Output>,
}

impl Script {
    /// Waits for success, and returns standard output.
    #[track_caller]
    pub fn output(self) -> String {
        let script = &self.script;
        let Ok(output) = self.ended.recv_timeout(PATIENCE) else {
            kill_process_group(self.group, Signal::KILL).unwrap();
            panic!("{script}\ndid not end: {:?}", self.ended.recv());
        };
        assert!(output.status.success(), "{script}\nfailed: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }
}
