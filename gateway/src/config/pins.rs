//! `user_pins`.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use seatgate::{Finding, UserPins};

use super::{Config, Context, Purpose, UsageError, graph, seats, state};

const KEY: &str = "user_pins";
const FILE_NAME: &str = "pins.sqlite";
/// Stands in for the key where there is no configuration file.
const VARIABLE: &str = "SEATGATE_USER_PINS";

#[derive(Debug, PartialEq)]
pub enum Place {
    Off,
    Graph,
    Redis,
    File(PathBuf),
}

/// The configured pins. Under [`Purpose::Check`] they are read-only, and a missing file stays missing.
pub fn open(config: &Config, cx: &mut Context) -> Result<Option<UserPins>, UsageError> {
    let place = place(config, cx)?;
    open_at(&place, config, cx)
}

pub fn place(config: &Config, cx: &Context) -> Result<Place, UsageError> {
    match chosen(config, cx).as_deref().map(str::trim) {
        None => default_place(config, cx),
        Some("off") => Ok(Place::Off),
        Some("graph") => Ok(Place::Graph),
        Some("redis") => Ok(Place::Redis),
        // These would otherwise name a file, which is never what was meant.
        Some(word) if !word.contains(['.', '/']) || word.contains("://") => {
            Err(cx.error(KEY, r#"user_pins is a file such as "pins.sqlite", or "graph", "redis" or "off""#))
        }
        Some(path) => Ok(Place::File(cx.path(Path::new(path)))),
    }
}

/// What `seatgate doctor` reports about the pins.
pub async fn diagnose(config: &Config, cx: &mut Context) -> Result<Vec<Finding>, UsageError> {
    let Some(pins) = open(config, cx)? else {
        let detail = if has_provider(config) {
            "off, so whoever has a name at the provider gets its data"
        } else {
            "none are kept, since the operator chooses every name"
        };
        return Ok(vec![Finding::pass("user pins", detail)]);
    };
    let mut findings = pins.diagnose().await;
    if chosen(config, cx).is_none()
        && config.graph.is_some()
        && let Some(redis) = seats::redis(config, cx)?
        && UserPins::in_redis(&redis).accounts().await.is_ok_and(|accounts| !accounts.is_empty())
    {
        let detail = "Redis holds user pins, which are not in force now that there is a graph";
        findings.push(Finding::fail("user pins", detail, r#"set user_pins = "redis""#));
    }
    Ok(findings)
}

fn open_at(place: &Place, config: &Config, cx: &mut Context) -> Result<Option<UserPins>, UsageError> {
    let graph = config.graph.as_ref().map(|_| graph::path(config, cx)).transpose()?;
    // Its settings are part of the key, and the files that it reads are noticed by `reuse`.
    let redis = config.redis.as_ref().filter(|_| *place == Place::Redis).map(seats::Redis::key);
    cx.reuse((place, graph, redis, cx.purpose), |cx| {
        let pins = match (place, cx.purpose) {
            (Place::Off, _) => return Ok(None),
            (Place::Graph, _) => return Ok(Some(UserPins::in_graph(&graph::open(config, cx)?))),
            (Place::Redis, _) => {
                let missing = "there is no Redis to keep user pins in: add [redis]";
                Ok(UserPins::in_redis(&seats::redis(config, cx)?.ok_or_else(|| cx.error(KEY, missing))?))
            }
            (Place::File(path), Purpose::Run) => UserPins::open(path),
            (Place::File(path), Purpose::Check) => UserPins::open_read_only(path),
        };
        let mut pins = pins.map_err(|error| cx.error(KEY, format!("{error}{}", without_file(cx))))?;
        if config.graph.is_some() {
            pins = pins.honouring(&graph::open(config, cx)?);
        }
        Ok(Some(if cx.purpose == Purpose::Check { pins.read_only() } else { pins }))
    })
}

fn chosen(config: &Config, cx: &Context) -> Option<String> {
    let variable = || std::env::var(VARIABLE).ok().filter(|value| !value.trim().is_empty());
    if cx.file().is_some() { config.user_pins.clone() } else { variable() }
}

fn default_place(config: &Config, cx: &Context) -> Result<Place, UsageError> {
    let (volume, file) = (state::volume(), state::path(FILE_NAME, cx));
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

/// Whether anyone but the operator chooses names.
fn has_provider(config: &Config) -> bool {
    !config.oidc.is_empty() || config.gitlab.is_some() || config.github.is_some()
}

fn is_on_a_volume(folder: &Path) -> bool {
    let device = |path: &Path| path.metadata().map(|metadata| metadata.dev());
    matches!((device(folder), device(Path::new("/"))), (Ok(own), Ok(root)) if own != root)
}

fn without_file(cx: &Context) -> String {
    if cx.file().is_some() { String::new() } else { format!(" (without a file, that is {VARIABLE})") }
}
