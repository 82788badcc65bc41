//! Opens the store of sign-in's grants.

use seatgate::sign_in::Grants;

use super::location::Location;
use crate::config::state::{self, Place};
use crate::config::{Config, Context, Purpose};
use crate::error::UsageError;

const KEY: &str = "sign_in.store";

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
    Ok(grants
        .map_err(|error| cx.locate_error("sign_in", error))?
        .get())
}
