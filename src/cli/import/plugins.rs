//! Who decides on a listener's logins and topics. Mosquitto 2.1 can read its password and ACL files
//! through plugins, and the first to have a verdict gives it.

use std::path::Path;

use super::directives::{Directive, Directives, Scope};

/// The plugins that come with Mosquitto and have no say in access.
const BYSTANDERS: [&str; 2] = ["mosquitto_persist_sqlite", "mosquitto_sparkplug_aware"];

#[derive(Default)]
pub struct Authorities<'a> {
    /// The lines that set up the password file. The last of them holds its path.
    pub password_file: Vec<&'a Directive>,
    pub acl_file: Vec<&'a Directive>,
    /// An authority that Caddis cannot consult.
    pub external: Option<&'a Directive>,
}

impl<'a> Authorities<'a> {
    /// Goes through them as Mosquitto does: the whole broker's before the listener's own, and
    /// plugins before the `password_file` and `acl_file` directives.
    pub fn of(directives: &'a Directives, listener: &Scope<'a>, is_per_listener: bool) -> Self {
        let all = directives.all();
        let (shared, own): (&[_], &[_]) = match is_per_listener {
            true => (&["global_plugin"], &["plugin_use", "plugin", "auth_plugin"]),
            false => (&["global_plugin", "plugin", "auth_plugin"], &["plugin_use"]),
        };
        let mut found = Self::default();
        for (scope, names, has_files) in [
            (&all, shared, !is_per_listener),
            (listener, own, is_per_listener),
        ] {
            let mut uses = scope.named(names);
            uses.sort_by_key(|it| it.plugin);
            for line in uses {
                found.add_plugin(line, &directives.of_plugin(line.plugin));
            }
            if has_files {
                offer(&mut found.password_file, scope.get("password_file"));
                offer(&mut found.acl_file, scope.get("acl_file"));
            }
        }
        found.external = found.external.or(all.every("clientid_prefixes").next());
        found
    }

    /// `plugin` starts with the line that loads it, which `line` is or refers to.
    fn add_plugin(&mut self, line: &'a Directive, plugin: &Scope<'a>) {
        let Some(&load) = plugin.0.first().filter(|_| line.plugin.is_some()) else {
            self.external.get_or_insert(line);
            return;
        };
        let path = load.value.rsplit(' ').next().unwrap_or_default();
        let name = Path::new(path)
            .file_stem()
            .unwrap_or_default()
            .to_string_lossy();
        let option = |key: &str| {
            let [new, old] = ["plugin_opt_", "auth_opt_"].map(|prefix| format!("{prefix}{key}"));
            plugin.last_of(&[&new, &old])
        };
        match (&*name, option("password_file"), option("acl_file")) {
            ("mosquitto_password_file", Some(file), _) => {
                offer(&mut self.password_file, [load, line, file])
            }
            ("mosquitto_acl_file", _, Some(file)) => offer(&mut self.acl_file, [load, line, file]),
            (name, ..) if BYSTANDERS.contains(&name) => {}
            _ => _ = self.external.get_or_insert(line),
        }
    }
}

/// Neither kind of file ever leaves a verdict to the next, so only the first counts.
fn offer<'a>(chosen: &mut Vec<&'a Directive>, lines: impl IntoIterator<Item = &'a Directive>) {
    if chosen.is_empty() {
        chosen.extend(lines);
    } else {
        let why = "Mosquitto asks another file first, and never gets to this one";
        lines.into_iter().for_each(|line| line.drop_because(why));
    }
}
