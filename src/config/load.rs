//! Merging a file and the environment into a [`Config`].

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use config::{ConfigError, File, FileFormat, Value};

use super::{Config, Error, FileError, read_text};

/// The keys whose variables hold a list, separated by commas.
const LISTS: [&str; 3] = ["auth.admins", "history.topics", "history.exclude"];

/// A `CADDIS_*` variable that sets a key.
struct Variable {
    name: String,
    key: String,
    text: String,
}

impl Variable {
    /// Other `CADDIS_*` names are not ours to refuse: the client commands read `CADDIS_URL`, and
    /// Kubernetes sets `CADDIS_PORT` and more for a service called caddis.
    fn recognise((name, text): (OsString, OsString)) -> Option<Self> {
        let name = name.into_string().ok()?;
        let path = name.strip_prefix("CADDIS_")?;
        (path == "DATA_DIR" || path.contains("__")).then(|| Self {
            key: path.to_ascii_lowercase().replace("__", "."),
            text: text.to_string_lossy().into_owned(),
            name: name.clone(),
        })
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
            .map_err(|error| FileError::new(path, error.to_string().trim_end()))?;
        loaded = interpret(&merged, &path.display().to_string())?;
    }

    // Interpreting after each layer lets an error name the layer that caused it.
    let variables = environment.into_iter().filter_map(Variable::recognise);
    let variables: Vec<_> = variables.collect();
    for variable in &variables {
        merged = config::Config::builder()
            .add_source(merged)
            .set_override(&variable.key, variable.value())
            .and_then(|builder| builder.build())
            .map_err(|error| describe(error, &variable.name))?;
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
    if key == "listener" {
        cause += "; write each one in the file, under [[listener]]";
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
    if let Some(auth) = &mut config.auth {
        paths.extend(auth.acl_file.as_mut().map(|path| ("auth.acl_file", path)));
        let password_file = auth.password_file.as_mut();
        paths.extend(password_file.map(|path| ("auth.password_file", path)));
    }
    for tls in config.listeners.iter_mut().filter_map(|l| l.tls.as_mut()) {
        let files = [&mut tls.cert, &mut tls.key].into_iter();
        paths.extend(files.chain(&mut tls.client_ca).map(|p| ("listener", p)));
    }
    paths
}
