//! Opens the store of sign-in's grants.

use std::time::Duration;

use seatgate::sign_in::Grants;

use super::location::Location;
use crate::config::state::{self, Place};
use crate::config::{Config, Context, HumanDuration, Purpose};
use crate::error::UsageError;

const KEY: &str = "sign_in.store";
const DEFAULT_STALE_GRACE: Duration = Duration::from_secs(5);

/// Opens the grants. A reload keeps the store, with its copy and counts, while its place stays the same.
///
/// # Errors
///
/// Fails if there is no `[sign_in]`, or if its store cannot be opened.
pub fn grants(config: &Config, cx: &mut Context) -> Result<Grants, UsageError> {
    if config.sign_in.is_none() {
        return Err(cx.error("", "there is no [sign_in], so there are no grants"));
    }
    let place = state::grants(config, cx);
    if place == Place::Redis && !config.has_secret() {
        return Err(cx.error(
            KEY,
            "replicas must share the secret behind their grants: set secret_file",
        ));
    }
    let missing = "there is no Redis to keep grants in: add [redis]";
    let settings = (Location::of(place, KEY, missing, config, cx)?, cx.purpose);
    let grants = cx.parts.reuse(settings, |settings| match settings {
        (Location::Redis(redis), _) => Ok(Grants::in_redis(redis)),
        (Location::File(path), Purpose::Run) => Grants::open(path),
        (Location::File(path), Purpose::Check) => Grants::open_read_only(path),
    });
    grants
        .and_then(|grants| grants.get().stale_grace(stale_grace(config)))
        .map_err(|error| cx.locate_error("sign_in", error))
}

/// Returns how long grants and records are trusted from memory while their store does not answer.
pub(super) fn stale_grace(config: &Config) -> Duration {
    match config.sign_in.as_ref().and_then(|table| table.stale_grace) {
        Some(HumanDuration(grace)) => grace,
        None => DEFAULT_STALE_GRACE,
    }
}
