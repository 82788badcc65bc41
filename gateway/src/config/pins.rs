//! The `user_pins` key: where user pins are kept.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::{Config, Context, state};
use crate::error::UsageError;

/// The key's name.
pub const KEY: &str = "user_pins";
/// Stands in for the key where there is no configuration file.
const VARIABLE: &str = "SEATGATE_USER_PINS";

/// Where user pins are kept.
#[derive(Clone, Debug, PartialEq)]
pub enum Place {
    Off,
    Graph,
    Redis,
    File(PathBuf),
}

/// Returns where user pins are kept.
///
/// # Errors
///
/// Fails if `user_pins` names no place, or if the default place would lose pins.
pub fn place(config: &Config, cx: &Context) -> Result<Place, UsageError> {
    match chosen(config, cx).as_deref().map(str::trim) {
        None => default_place(config, cx),
        Some("off") => Ok(Place::Off),
        Some("graph") => Ok(Place::Graph),
        Some("redis") => Ok(Place::Redis),
        // These would otherwise name a file, which is never what was meant.
        Some(word) if !word.contains(['.', '/']) || word.contains("://") => Err(cx.error(
            KEY,
            r#"user_pins is a file such as "pins.sqlite", or "graph", "redis" or "off""#,
        )),
        Some(path) => Ok(Place::File(cx.path(Path::new(path)))),
    }
}

/// Returns the value of `user_pins`, or without a configuration file that of its variable.
pub fn chosen(config: &Config, cx: &Context) -> Option<String> {
    if cx.file().is_some() {
        return config.user_pins.clone();
    }
    let value = std::env::var(VARIABLE).ok();
    value.filter(|value| !value.trim().is_empty())
}

/// Chooses the place when `user_pins` is not set.
fn default_place(config: &Config, cx: &Context) -> Result<Place, UsageError> {
    match state::chosen(state::PINS_FILE, config, cx) {
        Some(state::Place::File(file)) if file.exists() && config.graph.is_none() => {
            return Ok(Place::File(file));
        }
        Some(_) if !has_provider(config) => return Ok(Place::Off),
        Some(state::Place::Redis) => return Ok(Place::Redis),
        Some(state::Place::File(file)) if config.graph.is_none() => return Ok(Place::File(file)),
        // On disk, a graph holds the pins of its own nodes.
        Some(state::Place::File(_)) | None => {}
    }
    let volume = state::volume();
    let file = state::folder(config, cx).join(state::PINS_FILE);
    let shared = match (&config.graph, &config.redis) {
        (Some(_), _) => Some((Place::Graph, "graph")),
        (None, Some(_)) => Some((Place::Redis, "redis")),
        (None, None) => None,
    };
    let fault = match (shared, volume) {
        // Adding a table must not silently free every name.
        (Some((_, table)), _) if file.exists() => format!(
            "[{table}] would take over from {} without its pins: set user_pins to that file, or to \
             \"{table}\" once `seatgate identity pins --json` and `identity pin` have moved them",
            file.display()
        ),
        _ if file.exists() => return Ok(Place::File(file)),
        _ if !has_provider(config) => return Ok(Place::Off),
        (Some((place, _)), _) => return Ok(place),
        (None, Some(folder)) if !is_on_a_volume(&folder) => format!(
            "user pins would be lost with this container: mount a volume at {}, add [redis], or set user_pins{}",
            folder.display(),
            without_file(cx)
        ),
        (None, _) => return Ok(Place::File(file)),
    };
    Err(cx.error(KEY, fault))
}

/// Whether an identity provider is configured, so that someone other than the operator chooses
/// names.
pub fn has_provider(config: &Config) -> bool {
    !config.oidc.is_empty() || config.gitlab.is_some() || config.github.is_some()
}

/// Whether `folder` is on another file system than `/`.
fn is_on_a_volume(folder: &Path) -> bool {
    let device = |path: &Path| path.metadata().map(|metadata| metadata.dev());
    matches!((device(folder), device(Path::new("/"))), (Ok(own), Ok(root)) if own != root)
}

/// Returns a note for an error that names the variable which stands in for `user_pins`. With a
/// configuration file it is empty.
pub fn without_file(cx: &Context) -> String {
    if cx.file().is_some() {
        String::new()
    } else {
        format!(" (without a file, that is {VARIABLE})")
    }
}
