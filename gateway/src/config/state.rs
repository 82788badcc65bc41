//! The top-level `state` key: where each store is kept.
//!
//! A store's own key, such as `user_blocks`, decides first. Then comes `state`, and then the store's default.

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::{Config, Context, pins};
use crate::error::UsageError;

/// The name of the secret that the gateway makes for itself when the configuration names none.
pub const SECRET_FILE: &str = "seatgate.secret";
pub(super) const PINS_FILE: &str = "pins.sqlite";
const BLOCKS_FILE: &str = "blocks.json";
const GRANTS_FILE: &str = "grants.sqlite";
const GRAPH_FILE: &str = "graph.sqlite";
const RECORDS_FILE: &str = "records.sqlite";
const REGISTRY_FILE: &str = "registry.json";
/// The mark that a gateway leaves beside a registry which is lost or older.
const REGISTRY_MARK_FILE: &str = "registry.json.lost";
/// The files of the stores that can be in a folder or in Redis.
const STORE_FILES: [&str; 5] = [
    REGISTRY_FILE,
    GRANTS_FILE,
    BLOCKS_FILE,
    PINS_FILE,
    RECORDS_FILE,
];
const HOMES: &str = "homes";
const KEY: &str = "state";
const REDIS: &str = "redis";

/// Where one store is kept.
#[derive(Clone, Debug, PartialEq)]
pub enum Place {
    File(PathBuf),
    Redis,
}

/// A store that `state` has taken from its default place on disk.
struct Moved {
    /// What the store holds, such as "user blocks".
    what: &'static str,
    /// The key that would keep the store where it is, if it has one.
    key: Option<&'static str>,
    from: PathBuf,
}

/// Returns the folder that the container image sets aside for state, since its own file system does not last.
pub fn volume() -> Option<PathBuf> {
    let folder = std::env::var_os("SEATGATE_STATE_VOLUME")?;
    if folder.is_empty() {
        return None;
    }
    Some(folder.into())
}

/// Returns the folder for state that is always on disk, such as homes and the self-made secret.
pub fn folder(config: &Config, cx: &Context) -> PathBuf {
    chosen_folder(config, cx).unwrap_or_else(|| default_folder(cx))
}

/// Returns the folder below which stdio servers get their callers' homes, unless a route sets `home`.
pub fn homes(config: &Config, cx: &Context) -> PathBuf {
    folder(config, cx).join(HOMES)
}

/// Returns the path of the secret that the gateway makes for itself.
pub fn secret_file(config: &Config, cx: &Context) -> PathBuf {
    folder(config, cx).join(SECRET_FILE)
}

/// Returns where the seat registry is kept.
pub fn seats(config: &Config, cx: &Context) -> Place {
    let own = config.seats.as_ref().and_then(|it| it.registry.as_deref());
    match own {
        Some(path) => named(path, cx),
        None => chosen(REGISTRY_FILE, config, cx)
            .unwrap_or_else(|| Place::File(cx.path(Path::new(REGISTRY_FILE)))),
    }
}

/// Returns where sign-in's grants are kept.
pub fn grants(config: &Config, cx: &Context) -> Place {
    let own = config.sign_in.as_ref().and_then(|it| it.store.as_deref());
    match own {
        Some(path) => named(path, cx),
        None => chosen(GRANTS_FILE, config, cx)
            .unwrap_or_else(|| Place::File(default_folder(cx).join(GRANTS_FILE))),
    }
}

/// Returns where the records of every other kind are kept. They have no key of their own.
pub fn records(config: &Config, cx: &Context) -> Place {
    chosen(RECORDS_FILE, config, cx).unwrap_or_else(|| default_records(config, cx))
}

/// Whether the folder that `state` names holds a store already.
pub fn is_folder_in_use(config: &Config, cx: &Context) -> bool {
    let Some(folder) = chosen_folder(config, cx) else {
        return false;
    };
    STORE_FILES.iter().any(|name| folder.join(name).exists())
}

/// Returns the identity graph's file, or `None` without `[graph]`. A graph is never in Redis.
pub fn graph(config: &Config, cx: &Context) -> Option<PathBuf> {
    if let Some(path) = &config.graph.as_ref()?.path {
        return Some(cx.path(path));
    }
    Some(match chosen_folder(config, cx) {
        Some(folder) => folder.join(GRAPH_FILE),
        None => cx.path(Path::new(GRAPH_FILE)),
    })
}

/// Returns where user blocks are kept, or `None` if they are off.
///
/// # Errors
///
/// Fails if `user_blocks` names no place, or if adding `[redis]` would leave a file of blocks behind.
pub fn blocks(config: &Config, cx: &Context) -> Result<Option<Place>, UsageError> {
    let error = |message: &str| cx.error("user_blocks", message);
    match config.user_blocks.as_deref().map(str::trim) {
        Some("off") => return Ok(None),
        Some(REDIS) => return Ok(Some(Place::Redis)),
        Some(path) if path.contains(['.', '/']) && !path.contains("://") => {
            return Ok(Some(Place::File(cx.path(Path::new(path)))));
        }
        Some(_) => {
            return Err(error(
                r#"user_blocks is a file such as "blocks.json", or "redis" or "off""#,
            ));
        }
        None => {}
    }
    if let Some(place) = chosen(BLOCKS_FILE, config, cx) {
        return Ok(Some(place));
    }
    let file = default_folder(cx).join(BLOCKS_FILE);
    if config.redis.is_none() {
        return Ok(Some(Place::File(file)));
    }
    // Adding a table must not silently let everyone back in.
    if file.exists() {
        return Err(error(&format!(
            "[redis] would take over from {} without its blocks: set user_blocks to that file, or to \
             \"redis\" between `seatgate backup` and `restore`",
            file.display()
        )));
    }
    Ok(Some(Place::Redis))
}

/// Lists the files and folders in which this configuration keeps state or seat tokens, whether or not they exist
/// yet. SQLite keeps `-wal` and `-shm` files beside its own. Homes are not listed, but may be below a listed folder.
pub fn paths(config: &Config, cx: &Context) -> Vec<PathBuf> {
    let mut places = Vec::from_iter(blocks(config, cx).ok().flatten());
    places.push(records(config, cx));
    let mut paths = vec![secret_file(config, cx)];
    paths.extend(chosen_folder(config, cx).or_else(volume));
    paths.extend(graph(config, cx));
    if let Some(table) = &config.seats {
        places.push(seats(config, cx));
        paths.push(cx.path(&table.tokens_dir));
    }
    if config.sign_in.is_some() {
        places.push(grants(config, cx));
    }
    if let Ok(pins::Place::File(path)) = pins::place(config, cx) {
        paths.push(path);
    }
    for place in places {
        if let Place::File(path) = place {
            paths.push(path);
        }
    }
    paths
}

/// Checks `state`, and that it leaves no store's data behind on disk.
///
/// # Errors
///
/// Fails if `state` names no usable place, or if a store's default file still holds data.
pub(super) fn check(config: &Config, cx: &Context) -> Result<(), UsageError> {
    let Some(text) = config.state.as_deref().map(str::trim) else {
        return Ok(());
    };
    if text.is_empty() || text.contains("://") {
        return Err(cx.error(
            KEY,
            r#"state is a folder such as "state", or "redis" with the URL in [redis]"#,
        ));
    }
    // Replicas would each keep their own state in a folder called `Redis`.
    if text != REDIS && text.eq_ignore_ascii_case(REDIS) {
        let message = format!(r#"write "redis" in lower case, or "./{text}" for a folder"#);
        return Err(cx.error(KEY, message));
    }
    if text.starts_with('~') {
        return Err(cx.error(KEY, "~ is not expanded here: write the whole path"));
    }
    if text == REDIS && config.redis.is_none() {
        return Err(cx.error(KEY, "there is no Redis to keep state in: add [redis]"));
    }
    if let Some(folder) = chosen_folder(config, cx)
        && folder.is_file()
    {
        let message = format!("{} is a file: name a folder", folder.display());
        return Err(cx.error(KEY, message));
    }

    let mut left_behind = moved_stores(config, cx);
    left_behind.retain(|store| holds_data(&store.from));
    if left_behind.is_empty() {
        return Ok(());
    }
    let mut message = "state would leave data behind:".to_owned();
    for store in &left_behind {
        message += &format!("\n  {} holds {}", store.from.display(), store.what);
        if let Some(key) = store.key {
            message += &format!("; {key} would keep it there");
        }
    }
    message += &match chosen_folder(config, cx) {
        Some(folder) => format!(
            "\nTo move: stop the gateway, and move each of these into {}, with any -wal and -shm file.",
            folder.display()
        ),
        None => "\nTo move: without `state`, stop the gateway and run `seatgate backup FILE`. Then move these \
                 files away, set `state`, and run `seatgate restore FILE`."
            .to_owned(),
    };
    Err(cx.error(KEY, message))
}

/// Checks that a reload leaves no store behind in the folder that `state` named until now. `old` is that value.
///
/// # Errors
///
/// Fails if that folder has a store's file with data, and `config` no longer uses the file.
pub fn check_reload(old: &str, config: &Config, cx: &Context) -> Result<(), UsageError> {
    if old.trim() == REDIS {
        return Ok(());
    }
    let folder = cx.path(Path::new(old.trim()));
    let in_use = paths(config, cx);
    let mut left_behind = Vec::new();
    for name in STORE_FILES.into_iter().chain([GRAPH_FILE]) {
        let file = folder.join(name);
        if holds_data(&file) && !in_use.iter().any(|path| is_same_file(&file, path)) {
            left_behind.push(name);
        }
    }
    if left_behind.is_empty() {
        return Ok(());
    }
    let message = format!(
        "state would leave data behind: {} holds {}.\nTo move: stop the gateway and move the files, or use \
         `seatgate backup` and `restore`.",
        folder.display(),
        left_behind.join(", ")
    );
    Err(cx.error(KEY, message))
}

/// Creates the folder that `state` names, with mode 0700.
///
/// # Errors
///
/// Fails if the folder is missing and cannot be created.
pub(super) fn create_folder(config: &Config, cx: &Context) -> Result<(), UsageError> {
    let Some(folder) = chosen_folder(config, cx) else {
        return Ok(());
    };
    if folder.is_dir() {
        return Ok(());
    }
    if let Err(error) = DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&folder)
    {
        let message = format!(
            "cannot create {}: {error}; name a folder that this user can write",
            folder.display()
        );
        return Err(cx.error(KEY, message));
    }
    // If root runs a command first, the gateway's user must still be able to open the folder.
    if let Ok(parent) = folder.join("..").metadata()
        && parent.uid() != 0
    {
        _ = std::os::unix::fs::lchown(&folder, Some(parent.uid()), None);
    }
    Ok(())
}

/// Returns where `state` puts the store whose file is called `name`, or `None` if `state` is not set.
pub(super) fn chosen(name: &str, config: &Config, cx: &Context) -> Option<Place> {
    config.state.as_ref()?;
    Some(match chosen_folder(config, cx) {
        Some(folder) => Place::File(folder.join(name)),
        None => Place::Redis,
    })
}

/// Returns the folder of the files that the gateway makes for itself when `state` names none.
pub(super) fn default_folder(cx: &Context) -> PathBuf {
    volume().unwrap_or_else(|| cx.path(Path::new("")))
}

fn chosen_folder(config: &Config, cx: &Context) -> Option<PathBuf> {
    match config.state.as_deref()?.trim() {
        REDIS => None,
        folder => Some(cx.path(Path::new(folder))),
    }
}

/// Returns where records are kept without `state`: with the grants if there is a `[sign_in]`. Otherwise they are in
/// Redis if there is one, unless their file exists from before.
fn default_records(config: &Config, cx: &Context) -> Place {
    let file = default_folder(cx).join(RECORDS_FILE);
    let Some(table) = &config.sign_in else {
        if config.redis.is_some() && !file.exists() {
            return Place::Redis;
        }
        return Place::File(file);
    };
    match table.store.as_deref().map(|store| named(store, cx)) {
        Some(Place::Redis) => Place::Redis,
        Some(Place::File(grants)) => Place::File(grants.with_file_name(RECORDS_FILE)),
        None => Place::File(file),
    }
}

/// Reads the value of a key that takes a file or "redis".
fn named(path: &Path, cx: &Context) -> Place {
    if path == Path::new(REDIS) {
        Place::Redis
    } else {
        Place::File(cx.path(path))
    }
}

/// Lists the stores in use that have no key of their own, and that `state` puts somewhere new.
fn moved_stores(config: &Config, cx: &Context) -> Vec<Moved> {
    let mut moved = Vec::new();
    let mut add = |what, key, from: PathBuf, name| {
        let Some(to) = chosen(name, config, cx) else {
            return;
        };
        if !matches!(&to, Place::File(to) if is_same_file(&from, to)) {
            moved.push(Moved { what, key, from });
        }
    };
    let default = default_folder(cx);
    if config
        .seats
        .as_ref()
        .is_some_and(|it| it.registry.is_none())
    {
        let from = cx.path(Path::new(REGISTRY_FILE));
        add("seats", Some("seats.registry"), from, REGISTRY_FILE);
        let from = cx.path(Path::new(REGISTRY_MARK_FILE));
        add("the mark of lost seats", None, from, REGISTRY_MARK_FILE);
    }
    if config.sign_in.as_ref().is_some_and(|it| it.store.is_none()) {
        let from = default.join(GRANTS_FILE);
        add("grants", Some("sign_in.store"), from, GRANTS_FILE);
    }
    if config.user_blocks.is_none() {
        let from = default.join(BLOCKS_FILE);
        add("user blocks", Some("user_blocks"), from, BLOCKS_FILE);
    }
    if config.user_pins.is_none() {
        let from = default.join(PINS_FILE);
        add("user pins", Some("user_pins"), from, PINS_FILE);
    }
    if let Place::File(from) = default_records(config, cx) {
        add("records", None, from, RECORDS_FILE);
    }

    // The rest is always on disk, so `state = "redis"` does not move it.
    if chosen_folder(config, cx).is_some() {
        if config.graph.as_ref().is_some_and(|it| it.path.is_none()) {
            let from = cx.path(Path::new(GRAPH_FILE));
            add("the identity graph", Some("graph.path"), from, GRAPH_FILE);
        }
        if !config.has_secret() {
            let from = default.join(SECRET_FILE);
            add("the secret", Some("secret_file"), from, SECRET_FILE);
        }
        if uses_default_homes(config, cx) {
            add("homes", Some("home"), default.join(HOMES), HOMES);
        }
    }
    moved
}

/// Whether a stdio route has no `home`, and no other route names the default folder of homes as its own.
fn uses_default_homes(config: &Config, cx: &Context) -> bool {
    let default = default_folder(cx).join(HOMES);
    let mut is_used = false;
    for route in config.route.iter().filter(|route| route.command.is_some()) {
        match route.process.as_ref().and_then(|it| it.home.as_deref()) {
            Some(home) if cx.path(home).starts_with(&default) => return false,
            Some(_) => {}
            None => is_used = true,
        }
    }
    is_used
}

fn holds_data(path: &Path) -> bool {
    match path.read_dir() {
        Ok(mut entries) => entries.next().is_some(),
        Err(_) => path.metadata().is_ok_and(|file| file.len() > 0),
    }
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    matches!((one.canonicalize(), other.canonicalize()), (Ok(one), Ok(other)) if one == other)
}
