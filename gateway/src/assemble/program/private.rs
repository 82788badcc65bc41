//! Lists the paths that the configuration makes private, so that no stdio server gets them.

use std::path::Path;

use toml::Value;

use super::{absolute, from_current_folder, homes_of};
use crate::assemble::audit::audit_file;
use crate::config::{Config, Context, Route, state};
use crate::error::UsageError;
use crate::sandbox::files::Private;

/// Returns everything that the processes of `route` must never have.
pub(super) fn collect(config: &Config, route: &Route, cx: &Context) -> Result<Private, UsageError> {
    let mut private = Private::default();
    private.add_service_accounts();

    let document = toml::from_str(cx.source()).map_err(|_| cx.error("", "this is not TOML"))?;
    let mut named = Vec::new();
    find_secret_files("", &document, &mut named);
    for path in named {
        private.files.push(absolute(Path::new(path), cx)?);
    }
    for file in cx
        .file()
        .into_iter()
        .chain(audit_file(config, cx).as_deref())
    {
        private.files.push(from_current_folder(file, cx)?);
    }

    let state_folder = state::folder(config, cx);
    let tokens = config.seats.as_ref().map(|it| cx.path(&it.tokens_dir));
    // The identity graph is Memory Core's own database, which that server cannot work without.
    let own_database = route.profile().and_then(|_| state::graph(config, cx));
    for path in state::paths(config, cx) {
        if Some(&path) == tokens.as_ref() {
            private.folders.push(from_current_folder(&path, cx)?);
        } else if path != state_folder && Some(&path) != own_database.as_ref() {
            private.files.push(from_current_folder(&path, cx)?);
        }
    }

    let default_homes = from_current_folder(&state::homes(config, cx), cx)?;
    private.folders.push(default_homes);
    for other in &config.route {
        if other.process.as_ref().is_some_and(|it| it.home.is_some()) {
            private.folders.push(homes_of(other, config, cx)?);
        }
        // A server that could write a lock could add its own tools to it.
        for file in other.upstream_socket.iter().chain(&other.tools_lock) {
            private.files.push(absolute(file, cx)?);
        }
    }

    if cx.file().is_some() {
        private.gateway_folders.push(absolute(Path::new("."), cx)?);
    }
    let state_folder = from_current_folder(&state_folder, cx)?;
    private.gateway_folders.push(state_folder);
    Ok(private)
}

/// Collects the files that the configuration names below `key`, except lists of authorities, which are public.
///
/// Every key that names a secret's file ends in `_file`. Reading the document by that rule, and not each table by
/// its type, means that a new key is covered without a change here.
fn find_secret_files<'a>(key: &str, value: &'a Value, found: &mut Vec<&'a str>) {
    match value {
        Value::String(path) if key.ends_with("_file") && !key.ends_with("ca_file") => {
            found.push(path);
        }
        Value::Array(items) => {
            for item in items {
                find_secret_files(key, item, found);
            }
        }
        Value::Table(table) if key == "secret_files" => {
            found.extend(table.values().filter_map(Value::as_str));
        }
        // The keys in `env` are the server's own.
        Value::Table(table) if key != "env" => {
            for (key, value) in table {
                find_secret_files(key, value, found);
            }
        }
        _ => {}
    }
}
