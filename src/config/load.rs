//! Merging a file and the environment into a [`Config`].

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use config::{ConfigError, File, FileFormat, Value};

use super::{Auth, Config, Error, FileError, read_text};

/// The keys whose variables hold a list, separated by commas.
const LISTS: [&str; 5] = [
    "auth.admins",
    "cluster.monitor",
    "cluster.servers",
    "history.topics",
    "history.exclude",
];

/// A `CADDIS_*` variable.
struct Variable {
    name: String,
    key: String,
    text: String,
}

impl Variable {
    fn recognise((name, text): (OsString, OsString)) -> Option<Self> {
        let name = name.into_string().ok()?;
        let path = name.strip_prefix("CADDIS_")?;
        Some(Self {
            key: path.to_ascii_lowercase().replace("__", "."),
            text: text.to_string_lossy().into_owned(),
            name,
        })
    }

    /// Whether it names a table of the configuration. Others are ignored: the client commands read
    /// `CADDIS_URL`, and Kubernetes sets `CADDIS_PORT` and more for a service called caddis.
    fn sets_a_key(&self) -> bool {
        self.key == "data_dir" || self.key.contains('.')
    }

    /// Refuses `CADDIS_LOG_LEVEL` and its kind, which would otherwise be passed over in silence.
    fn check_spelling(self) -> Result<(), Error> {
        let key = self.key.replacen('_', ".", 1);
        let meant = Self { key, ..self };
        let merged = meant.lay_over(config::Config::default());
        if merged.and_then(|it| interpret(&it, "")).is_err() {
            return Ok(());
        }
        let path = meant.key.to_ascii_uppercase().replace('.', "__");
        Err(Error::Key {
            source_name: Some(meant.name),
            key: meant.key,
            cause: format!("write it as CADDIS_{path}, with two underscores after the table"),
        })
    }

    fn lay_over(&self, below: config::Config) -> Result<config::Config, Error> {
        config::Config::builder()
            .add_source(below)
            .set_override(&self.key, self.value())
            .and_then(|builder| builder.build())
            .map_err(|error| describe(error, &self.name))
    }

    fn value(&self) -> Value {
        if LISTS.contains(&self.key.as_str()) {
            let items = self.text.split(',').map(str::trim);
            items.filter(|i| !i.is_empty()).collect::<Vec<_>>().into()
        } else {
            self.text.as_str().into()
        }
    }
}

pub(super) fn load(
    path: Option<&Path>,
    environment: impl IntoIterator<Item = (OsString, OsString)>,
) -> Result<Config, Error> {
    let mut merged = config::Config::default();
    let mut loaded = Config::default();
    if let Some(path) = path {
        merged = config::Config::builder()
            .add_source(File::from_str(&read_text(path)?, FileFormat::Toml))
            .build()
            .map_err(|error| FileError::new(path, without_quotation(&error)))?;
        loaded = interpret(&merged, &path.display().to_string())?;
    }

    // Interpreting after each layer lets an error name the layer that caused it.
    let variables = environment.into_iter().filter_map(Variable::recognise);
    let (variables, others): (Vec<_>, Vec<_>) = variables.partition(Variable::sets_a_key);
    others.into_iter().try_for_each(Variable::check_spelling)?;
    for variable in &variables {
        merged = variable.lay_over(merged)?;
        loaded = interpret(&merged, &variable.name)?;
    }

    if let Some(path) = path {
        let folder = path.parent().unwrap_or(Path::new(""));
        let is_from_file =
            |key: &str| merged.get::<Value>(key).is_ok() && variables.iter().all(|v| v.key != key);
        for (key, named) in paths(&mut loaded) {
            if is_from_file(key) {
                *named = folder.join(&named);
            }
        }
        loaded.source = Some(path.to_owned());
    }
    Ok(loaded)
}

/// A syntax error without the line that it quotes, which may hold a password.
fn without_quotation(error: &ConfigError) -> String {
    let is_quotation = |line: &str| {
        let after_margin = line.trim_start_matches(|it: char| it == ' ' || it.is_ascii_digit());
        after_margin.starts_with('|')
    };
    let text = error.to_string();
    Vec::from_iter(text.trim_end().lines().filter(|line| !is_quotation(line))).join(": ")
}

fn interpret(merged: &config::Config, source_name: &str) -> Result<Config, Error> {
    let interpreted = merged.clone().try_deserialize();
    interpreted.map_err(|error| describe(error, source_name))
}

fn describe(error: ConfigError, source_name: &str) -> Error {
    let (key, mut cause) = match error {
        ConfigError::At { error, key, .. } => (key, error.to_string()),
        ConfigError::NotFound(key) => (Some(key), "is missing".to_owned()),
        ConfigError::Type {
            key,
            unexpected,
            expected,
            ..
        } => (key, format!("expected {expected}, not {unexpected}")),
        other => (None, other.to_string()),
    };
    // The `config` crate leaves out the dot in `listener[0].bind`.
    let key = key
        .unwrap_or_default()
        .replace(']', "].")
        .replace("..", ".");
    let key = key.trim_end_matches('.').to_owned();
    if matches!(&*key, "listener" | "history.rule" | "bridge") {
        cause += &format!("; write each one in the file, under [[{key}]]");
    }
    Error::Key {
        source_name: Some(source_name.to_owned()),
        key,
        cause,
    }
}

/// Every path in `config`, with the key that sets it.
fn paths(config: &mut Config) -> Vec<(&'static str, &mut PathBuf)> {
    let mut paths = vec![("data_dir", &mut config.data_dir)];
    paths.extend(config.auth.iter_mut().flat_map(Auth::paths));
    if let Some(cluster) = &mut config.cluster {
        let mut files = vec![("cluster.credentials", &mut cluster.credentials)];
        if let Some(tls) = &mut cluster.tls {
            files.push(("cluster.tls.ca", &mut tls.ca));
            files.push(("cluster.tls.cert", &mut tls.cert));
            files.push(("cluster.tls.key", &mut tls.key));
        }
        paths.extend((files.into_iter()).filter_map(|(key, path)| Some((key, path.as_mut()?))));
    }
    for listener in &mut config.listeners {
        paths.extend(listener.paths().into_iter().map(|path| ("listener", path)));
    }
    for bridge in &mut config.bridges {
        paths.extend(bridge.paths().map(|path| ("bridge", path)));
    }
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sample_of_defaults_holds_the_defaults() {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("config/caddis.toml");
        let sample = load(Some(&path), []).unwrap();
        let defaults = Config {
            data_dir: path.with_file_name("caddis-data"),
            source: Some(path),
            ..Config::default()
        };
        assert_eq!(format!("{sample:?}"), format!("{defaults:?}"));
    }

    #[test]
    fn only_paths_that_the_file_sets_are_relative_to_it() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("caddis.toml");
        std::fs::write(&path, "[auth]\npassword_file = 'a'\nacl_file = 'b'").unwrap();
        let variables = [
            ("CADDIS_AUTH__ACL_FILE", "c"),
            ("CADDIS_AUTH__ADMINS", "007, ann"),
        ];
        let config = load(Some(&path), variables.map(|(k, v)| (k.into(), v.into()))).unwrap();
        let auth = config.auth.unwrap();
        assert_eq!(auth.password_file, Some(folder.path().join("a")));
        assert_eq!(auth.acl_file, Some("c".into()));
        assert_eq!(auth.admins, ["007", "ann"]);
        assert_eq!(config.data_dir, Path::new("caddis-data"));
    }
}
