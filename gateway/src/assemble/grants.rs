//! Opens the store of sign-in's grants.

use std::ops::RangeInclusive;
use std::time::Duration;

use seatgate::sign_in::Grants;

use super::location::Location;
use crate::config::state::{self, Place};
use crate::config::{Config, Context, HumanDuration, Purpose};
use crate::error::UsageError;

const KEY: &str = "sign_in.store";
const DEFAULT_STALE_GRACE: Duration = Duration::from_secs(5);
const STALE_GRACES: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(3600);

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
    let grants = grants.map_err(|error| cx.locate_error("sign_in", error))?;
    let grace = stale_grace(config, cx)?;
    let shared = grants.get();
    // The grace is in range, so setting it cannot fail.
    cx.change_shared(move || _ = shared.stale_grace(grace));
    Ok(grants.get())
}

/// Returns how long grants and records are trusted from memory while their store does not answer.
pub(super) fn stale_grace(config: &Config, cx: &Context) -> Result<Duration, UsageError> {
    let setting = config.sign_in.as_ref().and_then(|table| table.stale_grace);
    match setting {
        None => Ok(DEFAULT_STALE_GRACE),
        Some(HumanDuration(grace)) if STALE_GRACES.contains(&grace) => Ok(grace),
        Some(_) => Err(cx.error("sign_in.stale_grace", "the grace must be between 1s and 1h")),
    }
}
