//! Opens the store that holds every kind of record but seats, blocks, pins and grants.
//!
//! A new kind of state is a collection in this store. `backup`, `restore`, `doctor`, `user block` and a rotation of
//! the secret then cover it.

use seatgate::Finding;
use seatgate::store::RecordStore;
use secrecy::ExposeSecret;

use super::location::Location;
use super::{grants, secret};
use crate::config::state::{self, Place};
use crate::config::{Config, Context, Purpose};
use crate::error::UsageError;

/// Opens the records with the gateway's secrets. A reload keeps the store while its place stays the same.
///
/// Under [`Purpose::Run`] the store is followed and a missing file is created, so call this only for a configuration
/// that keeps some kind of record.
///
/// # Errors
///
/// Fails if the store cannot be opened, or a secret cannot be read.
pub fn open(config: &Config, cx: &mut Context) -> Result<RecordStore, UsageError> {
    let secret = secret::load(config, cx)?;
    let previous = secret::previous(config, cx)?;
    let grace = grants::stale_grace(config, cx)?;
    let store = open_without_secret(config, cx)?;
    let shared = store.clone();
    cx.change_shared(move || {
        let previous = previous.as_ref().map(ExposeSecret::expose_secret);
        let outcome = shared
            .secret(secret.expose_secret(), previous)
            .and_then(|store| store.stale_grace(grace));
        // Only a short secret fails here, and every route's gate refuses that too.
        if let Err(error) = outcome {
            tracing::error!(%error, "sealed records cannot be opened");
        }
    });
    if cx.purpose == Purpose::Run {
        store.follow();
    }
    Ok(store)
}

/// Opens the records without a secret, which is enough to copy and revoke them.
///
/// # Errors
///
/// Fails if the store cannot be opened.
pub fn open_without_secret(config: &Config, cx: &mut Context) -> Result<RecordStore, UsageError> {
    let missing = "there is no Redis to keep state in: add [redis]";
    let location = Location::of(state::records(config, cx), "state", missing, config, cx)?;
    let settings = (location, cx.purpose);
    let store = cx.parts.reuse(settings, |settings| match settings {
        (Location::Redis(redis), _) => Ok(RecordStore::in_redis(redis)),
        (Location::File(path), Purpose::Run) => RecordStore::open(path),
        (Location::File(path), Purpose::Check) => RecordStore::open_read_only(path),
    });
    match store {
        Ok(store) => Ok(store.get()),
        Err(error) => Err(cx.locate_error("", error)),
    }
}

/// Whether the store is in Redis or its file exists. Commands ask this first, so that they create no needless file.
pub fn exist(config: &Config, cx: &Context) -> bool {
    match state::records(config, cx) {
        Place::File(path) => path.exists(),
        Place::Redis => true,
    }
}

/// Returns what `seatgate doctor` reports about the records. While there are none, it reports only that the
/// store has lost changes, as after a flush.
///
/// # Errors
///
/// Fails if the store cannot be opened, or a secret cannot be read.
pub async fn diagnose(config: &Config, cx: &mut Context) -> Result<Vec<Finding>, UsageError> {
    let store = open_without_secret(config, cx)?;
    if store.backup().await.is_ok_and(|all| all.is_empty()) {
        let mut findings = store.diagnose().await;
        findings.retain(|finding| finding.check == "lost changes");
        return Ok(findings);
    }
    Ok(open(config, cx)?.diagnose().await)
}
