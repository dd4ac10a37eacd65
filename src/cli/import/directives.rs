//! The lines of a Mosquitto configuration, and what became of each.

use std::cell::RefCell;
use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use super::{dropped, shown};
use crate::config::{FileError, read_text, significant_lines};

/// All directives in the order that Mosquitto reads them.
pub struct Directives(Vec<Directive>);

pub struct Directive {
    pub name: String,
    /// The value, which is never shown unless the directive is known to hold no secret.
    pub value: String,
    /// The same, with anything that looks like a comment.
    pub raw_value: String,
    /// The indexes of the lines in its own file that began the listener, the bridge and the plugin
    /// that it would belong to.
    pub listener: Option<usize>,
    pub bridge: Option<usize>,
    pub plugin: Option<usize>,
    file: PathBuf,
    line: usize,
    /// What a relative path is taken to start from.
    base: PathBuf,
    disposition: RefCell<Disposition>,
}

#[derive(Default)]
struct Disposition {
    is_carried: bool,
    remarks: Vec<String>,
    drop_reason: Option<String>,
}

impl Directives {
    pub fn read(file: &Path) -> Result<Self, FileError> {
        let absolute = std::path::absolute(file).map_err(|error| FileError::new(file, error))?;
        let mut directives = Self(Vec::new());
        directives.read_file(file, absolute.parent().unwrap_or(&absolute), true)?;
        Ok(directives)
    }

    fn read_file(&mut self, file: &Path, base: &Path, is_main: bool) -> Result<(), FileError> {
        let (mut listener, mut bridge, mut plugin) = (None, None, None);
        let text = read_text(file)?;
        for (line, text) in significant_lines(&text) {
            let (name, value) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
            let is_name = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
            if !name.chars().all(is_name) {
                let cause = format!("line {line}: expected a directive, a space and a value");
                return Err(FileError::new(file, cause));
            }
            let name = name.to_ascii_lowercase();
            let here = Some(self.0.len());
            match &*name {
                "listener" => listener = here,
                "connection" => bridge = here,
                "plugin" | "auth_plugin" | "global_plugin" | "plugin_load" => plugin = here,
                "plugin_use" => plugin = self.plugin_named(without_comment(value)),
                _ => {}
            }
            let directive = Directive {
                name,
                value: without_comment(value).to_owned(),
                raw_value: value.trim().to_owned(),
                listener,
                bridge,
                plugin,
                file: file.to_owned(),
                line,
                base: base.to_owned(),
                disposition: RefCell::default(),
            };
            let mut included = Vec::new();
            if is_main && directive.name == "include_dir" {
                included = directive.included_files()?;
                directive.carry();
            }
            self.0.push(directive);
            for file in included {
                self.read_file(&file, base, false)?;
            }
        }
        Ok(())
    }

    fn plugin_named(&self, name: &str) -> Option<usize> {
        let is_it = |it: &Directive| it.value.split_whitespace().next() == Some(name);
        (self.0.iter()).position(|it| it.name == "plugin_load" && is_it(it))
    }

    pub fn all(&self) -> Scope<'_> {
        Scope(self.0.iter().collect())
    }

    /// The directives of one `listener`, or for `None` those that follow no listener.
    pub fn of_listener(&self, listener: Option<usize>) -> Scope<'_> {
        Scope(self.0.iter().filter(|d| d.listener == listener).collect())
    }

    pub fn of_bridge(&self, bridge: Option<usize>) -> Scope<'_> {
        Scope(self.0.iter().filter(|d| d.bridge == bridge).collect())
    }

    pub fn of_plugin(&self, plugin: Option<usize>) -> Scope<'_> {
        Scope(self.0.iter().filter(|d| d.plugin == plugin).collect())
    }

    /// One line for each directive that was dropped, or carried over with a difference.
    pub fn notes(&self) -> impl Iterator<Item = String> {
        self.0.iter().filter_map(Directive::note)
    }
}

/// The directives of the whole file, or of one listener, bridge or plugin.
#[derive(Clone)]
pub struct Scope<'a>(pub Vec<&'a Directive>);

impl<'a> Scope<'a> {
    pub fn every(&self, name: &str) -> impl Iterator<Item = &'a Directive> {
        self.0.iter().copied().filter(move |d| d.name == name)
    }

    pub fn named(&self, names: &[&str]) -> Vec<&'a Directive> {
        Vec::from_iter(self.0.iter().copied().filter(|d| names.contains(&&*d.name)))
    }

    /// The directive with this name that takes effect.
    pub fn get(&self, name: &str) -> Option<&'a Directive> {
        self.last_of(&[name])
    }

    /// The same, for a setting that has several names.
    pub fn last_of(&self, names: &[&str]) -> Option<&'a Directive> {
        self.named(names).into_iter().reduce(|earlier, later| {
            earlier.drop_because("a later line replaces it");
            later
        })
    }

    pub fn first_of(&self, names: &[&str]) -> Option<&'a Directive> {
        names.iter().find_map(|name| self.get(name))
    }

    pub fn flag(&self, name: &str) -> Result<Option<bool>, FileError> {
        self.get(name).map(Directive::flag).transpose()
    }

    pub fn is_on(&self, name: &str) -> Result<bool, FileError> {
        Ok(self.flag(name)? == Some(true))
    }

    pub fn path(&self, name: &str) -> Result<Option<PathBuf>, FileError> {
        self.get(name).map(Directive::path).transpose()
    }

    pub fn carry(&self, names: &[&str]) {
        let present = names.iter().filter_map(|name| self.get(name));
        present.for_each(Directive::carry);
    }
}

impl Directive {
    pub fn carry(&self) {
        self.disposition.borrow_mut().is_carried = true;
    }

    /// Notes how the directive will differ if it is carried over.
    pub fn remark(&self, remark: impl Into<String>) {
        let (remarks, remark) = (&mut self.disposition.borrow_mut().remarks, remark.into());
        if !remarks.contains(&remark) {
            remarks.push(remark);
        }
    }

    /// Notes why the directive is dropped, if nothing carries it over. The first reason stands.
    pub fn drop_because(&self, reason: &str) {
        let mut disposition = self.disposition.borrow_mut();
        disposition
            .drop_reason
            .get_or_insert_with(|| reason.to_owned());
    }

    /// The error for a value that Mosquitto would not start with either.
    pub fn invalid(&self, expected: impl Display) -> FileError {
        self.error(format_args!("needs {expected}, not {:?}", self.value))
    }

    pub fn error(&self, predicate: impl Display) -> FileError {
        let Self { line, name, .. } = self;
        FileError::new(&self.file, format!("line {line}: {name} {predicate}"))
    }

    pub fn flag(&self) -> Result<bool, FileError> {
        match self.value.to_ascii_lowercase().as_str() {
            "true" | "1" => Ok(true),
            "false" | "0" => Ok(false),
            _ => Err(self.invalid("true or false")),
        }
    }

    pub fn number<T: FromStr>(&self) -> Result<T, FileError> {
        let number = self.value.parse();
        number.map_err(|_| self.invalid("a whole number in range"))
    }

    pub fn is_for_bridge(&self) -> bool {
        dropped::is_for_bridge(&self.name)
    }

    pub fn path(&self) -> Result<PathBuf, FileError> {
        self.resolve(&self.value)
    }

    /// Mosquitto starts a relative path from its working folder, which the file does not name.
    pub fn resolve(&self, written: &str) -> Result<PathBuf, FileError> {
        if written.is_empty() {
            return Err(self.invalid("a path"));
        }
        let path: PathBuf = self.base.join(written).components().collect();
        if Path::new(written).is_relative() {
            self.remark(format!("the relative path is taken to be {}", shown(&path)));
        }
        Ok(path)
    }

    fn included_files(&self) -> Result<Vec<PathBuf>, FileError> {
        let folder = self.path()?;
        let listing = fs::read_dir(&folder).and_then(|entries| {
            let paths = entries.map(|entry| entry.map(|entry| entry.path()));
            paths.collect::<Result<Vec<_>, _>>()
        });
        // Skipping an unreadable folder could leave out the passwords or the ACL.
        let mut files = listing.map_err(|error| {
            let (line, folder) = (self.line, shown(&folder));
            FileError::new(
                &self.file,
                format!("line {line}: include_dir {folder}: {error}"),
            )
        })?;
        files.retain(|file| file.extension().is_some_and(|ending| ending == "conf"));
        // Mosquitto compares in upper case, so `_` follows the letters. A capital wins a tie.
        files.sort_by_cached_key(|file| {
            let bytes = file.as_os_str().as_encoded_bytes().iter();
            let letters = bytes.map(|byte| (byte.to_ascii_uppercase(), *byte));
            letters.collect::<Vec<_>>()
        });
        Ok(files)
    }

    fn note(&self) -> Option<String> {
        let disposition = self.disposition.borrow();
        let (verdict, why) = match (disposition.is_carried, &disposition.drop_reason) {
            (true, _) if disposition.remarks.is_empty() => return None,
            (true, _) => ("kept", disposition.remarks.join("; ")),
            (false, Some(drop_reason)) => ("dropped", drop_reason.clone()),
            (false, None) => ("dropped", dropped::reason(&self.name).to_owned()),
        };
        let (file, line, name) = (shown(&self.file), self.line, &self.name);
        Some(format!("{file}:{line}: {verdict} {name}: {why}"))
    }
}

/// A `#` starts a comment only after a space, since a path may hold one.
fn without_comment(value: &str) -> &str {
    let mut marks = value.match_indices('#').map(|(index, _)| &value[..index]);
    let before = marks.find(|before| before.is_empty() || before.ends_with(char::is_whitespace));
    before.unwrap_or(value).trim()
}
