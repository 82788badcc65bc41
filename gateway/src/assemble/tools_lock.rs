//! Reads a route's lock file, and builds the layer that enforces it.

use seatgate::{ToolChangeKind, ToolLock, ToolLockLayer};
use serde_json::Map;

use super::audit;
use crate::config::{Config, Context};
use crate::error::UsageError;

/// Marks a build that reads no lock file.
#[derive(Clone)]
struct WithoutLocks;

/// Makes `cx` build every route as if it had no lock, for the command that writes the files.
pub fn ignore_all(cx: &mut Context) {
    cx.once(WithoutLocks);
}

/// Reads the lock of `config.route[index]`, if it has one. A running gateway reloads when the file
/// changes.
///
/// # Errors
///
/// Fails if the file is missing or is not a lock file. A route never runs unlocked for that.
pub fn read(
    config: &Config,
    index: usize,
    cx: &mut Context,
) -> Result<Option<ToolLock>, UsageError> {
    let Some(path) = &config.route[index].tools_lock else {
        return Ok(None);
    };
    if cx.first::<WithoutLocks>().is_some() {
        return Ok(None);
    }
    let place = format!("route.{index}.tools_lock");
    let text = cx.text(&place, path);
    let file = cx.path(path);
    let name = file.display();
    if matches!(file.try_exists(), Ok(false)) {
        let message = format!("{name} does not exist: write it with `seatgate tools lock`");
        return Err(cx.error(&place, message));
    }
    match ToolLock::from_json(&text?) {
        Ok(lock) => Ok(Some(lock)),
        Err(error) => Err(cx.error(&place, format!("{name}: {error}"))),
    }
}

/// Builds the layer of `config.route[index]`, which records each difference in the audit trail.
pub(super) fn layer(
    config: &Config,
    index: usize,
    cx: &mut Context,
) -> Result<Option<ToolLockLayer>, UsageError> {
    let Some(lock) = read(config, index, cx)? else {
        return Ok(None);
    };
    let layer = ToolLockLayer::new(lock);
    let Some(log) = audit::audit_log(config, cx)? else {
        return Ok(Some(layer));
    };
    let route = config.route[index].path.clone();
    Ok(Some(layer.on_change(move |change, caller| {
        let mut details = Map::new();
        details.insert("route".into(), route.as_str().into());
        details.insert("change".into(), change.kind.name().into());
        if change.kind != ToolChangeKind::Instructions {
            details.insert("tool".into(), change.tool.as_str().into());
        }
        details.insert("seen_by".into(), caller.user_id().into());
        log.record("tool-change", &details);
    })))
}
