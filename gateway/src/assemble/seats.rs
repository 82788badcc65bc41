//! The seat registry, its verifier and its leases.

use std::path::PathBuf;

use seatgate::seat::{History, Registry, SeatVerifier};
use seatgate::{ConfigError, GateBuilder, SingleSessionLayer, Source};

use super::location::Location;
use super::redis::redis;
use crate::config::{Config, Context, HumanDuration, Reused, state};
use crate::error::UsageError;

const SOURCE: &str = "seats";

/// What the registry is built from.
#[derive(PartialEq)]
struct RegistrySettings {
    location: Location,
    plane: String,
    tokens_dir: PathBuf,
    stale_grace: Option<HumanDuration>,
}

/// What the verifier is built from. A reload keeps its copy of the registry while these stay the same.
#[derive(PartialEq)]
struct VerifierSettings {
    registry: RegistrySettings,
    history: Reused<History>,
}

/// Opens the registry that `[seats]` names, with its folder of token files.
///
/// # Errors
///
/// Fails if there is no `[seats]`, or on a mistake in it.
pub fn registry(config: &Config, cx: &mut Context) -> Result<Registry, UsageError> {
    RegistrySettings::read(config, cx)?
        .build()
        .map_err(|error| cx.locate_error("seats", error))
}

/// Opens the registry as [`registry`] does, but so that it writes no token to a file.
///
/// # Errors
///
/// Fails if there is no `[seats]`, or on a mistake in it.
pub fn registry_without_files(config: &Config, cx: &mut Context) -> Result<Registry, UsageError> {
    RegistrySettings::read(config, cx)?
        .build_without_files()
        .map_err(|error| cx.locate_error("seats", error))
}

/// Builds the credential source for seats. The list is empty without `[seats]`.
///
/// # Errors
///
/// Fails on a mistake in `[seats]` or `[redis]`.
pub fn sources(config: &Config, cx: &mut Context) -> Result<Vec<Source>, UsageError> {
    // A mistake in [redis] is reported even if nothing uses it yet.
    redis(config, cx)?;
    let Some(seats) = &config.seats else {
        return Ok(Vec::new());
    };
    let settings = VerifierSettings {
        registry: RegistrySettings::read(config, cx)?,
        // The history outlives the verifier, so that no change of settings lets an older registry in.
        history: cx.parts.keep(seats.plane.clone(), |_| History::default()),
    };
    let verifier = cx.parts.reuse(settings, |settings| {
        SeatVerifier::with_history(&settings.registry.build()?, settings.history.get())
    });
    let verifier = verifier.map_err(|error| cx.locate_error("seats", error))?;
    Ok(vec![
        Source::new(SOURCE, verifier.get()).user_prefix(&seats.user_prefix),
    ])
}

impl RegistrySettings {
    fn read(config: &Config, cx: &mut Context) -> Result<Self, UsageError> {
        let Some(seats) = &config.seats else {
            return Err(cx.error(
                "",
                "there are no seats in this configuration: add a [seats] table",
            ));
        };
        let place = state::seats(config, cx);
        let missing = r#"add a [redis] table with a url, such as "redis://127.0.0.1:6379""#;
        Ok(Self {
            location: Location::of(place, "seats.registry", missing, config, cx)?,
            plane: seats.plane.clone(),
            tokens_dir: cx.path(&seats.tokens_dir),
            stale_grace: seats.stale_grace,
        })
    }

    fn build(&self) -> Result<Registry, ConfigError> {
        Ok(self.build_without_files()?.tokens_dir(&self.tokens_dir))
    }

    fn build_without_files(&self) -> Result<Registry, ConfigError> {
        let mut registry = match &self.location {
            Location::File(path) => Registry::file(path, &self.plane)?,
            Location::Redis(redis) => Registry::redis(redis, &self.plane)?,
        };
        if let Some(HumanDuration(grace)) = self.stale_grace {
            registry = registry.stale_grace(grace)?;
        }
        Ok(registry)
    }
}

/// Gives the gate of `config.route[index]` its leases, if seats have one session each.
pub fn extend(
    gate: GateBuilder,
    config: &Config,
    index: usize,
    cx: &mut Context,
) -> Result<GateBuilder, UsageError> {
    let Some(seats) = &config.seats else {
        return Ok(gate);
    };
    if !seats.single_session {
        return match seats.session_lease {
            Some(_) => Err(cx.error(
                "seats.session_lease",
                "this has no effect without single_session = true",
            )),
            None => Ok(gate),
        };
    }
    let route = config.route[index].path.trim_end_matches('/');
    let mut leases = cx
        .parts
        .keep(route.to_owned(), |route| SingleSessionLayer::new(route))
        .get();
    if let Some(redis) = redis(config, cx)? {
        if !config.has_secret() {
            let message = "without secret_file, a restart ends every session while its lease still locks the seat";
            tracing::warn!("{}", cx.error("seats.single_session", message));
        }
        leases = leases.redis(&redis);
    }
    if let Some(HumanDuration(term)) = seats.session_lease {
        leases = leases
            .lease(term)
            .map_err(|error| cx.locate_error("seats", error))?;
    }
    Ok(gate.single_session(leases))
}
