//! Builds the credential sources.

mod common;
mod forge;
mod local;
mod oidc;

use seatgate::{AuthenticateLayer, Source, Sources};

use super::seats;
use super::upstream_token::Issuers;
use crate::config::{Config, Context};
use crate::error::UsageError;

/// Builds every source of `config`, with the seats first.
///
/// # Errors
///
/// Fails on a mistake in a source's table, or if two sources could give one user id to different
/// people.
pub fn all(config: &Config, cx: &mut Context) -> Result<Vec<Source>, UsageError> {
    Ok([seats::sources(config, cx)?, providers(config, cx)?].concat())
}

fn providers(config: &Config, cx: &mut Context) -> Result<Vec<Source>, UsageError> {
    let mut tables = Vec::new();
    let mut issuers = Vec::new();
    for (index, table) in config.oidc.iter().enumerate() {
        let place = format!("oidc.{index}");
        let (source, verifier) = oidc::source(table, &place, config, cx)?;
        tables.push((source, place));
        issuers.push(verifier);
    }
    cx.once(Issuers(issuers.clone()));
    if let Some(gitlab) = &config.gitlab {
        tables.push((forge::gitlab(gitlab, config, cx)?, "gitlab".into()));
    }
    if let Some(github) = &config.github {
        tables.push((forge::github(github, config, cx)?, "github".into()));
    }
    if let Some(local) = &config.local_bearer {
        tables.push((local::source(local, config, cx)?, "local_bearer".into()));
    }
    super::sign_in::accept_identity_assertions(&issuers, config, cx)?;
    check_apart(&tables, config, cx)?;
    Ok(tables.into_iter().map(|(source, _)| source).collect())
}

/// Adds the sources one by one, so that a clash of names is reported in the table that brings it.
fn check_apart(
    tables: &[(Source, String)],
    config: &Config,
    cx: &mut Context,
) -> Result<(), UsageError> {
    let mut all = seats::sources(config, cx)?;
    for (source, place) in tables {
        all.push(source.clone());
        let sources = Sources::new(all.clone())
            .shared_names(config.shared_names)
            .accept([source.name()]);
        AuthenticateLayer::from_sources(sources).map_err(|error| cx.locate_error(place, error))?;
    }
    Ok(())
}
