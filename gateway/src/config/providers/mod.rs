//! `[[oidc]]`, `[gitlab]`, `[github]` and `[local_bearer]`.

mod common;
mod drop_in;
mod forge;
mod local;
mod oidc;

use seatgate::{AuthenticateLayer, Source, Sources};

pub use self::drop_in::from_environment;
pub use self::forge::Forge;
pub use self::local::LocalBearer;
pub use self::oidc::Oidc;
use super::{Config, Context, UsageError, seats};

pub fn sources(config: &Config, cx: &mut Context) -> Result<Vec<Source>, UsageError> {
    let mut tables = Vec::new();
    for (index, oidc) in config.oidc.iter().enumerate() {
        let place = format!("oidc.{index}");
        tables.push((oidc.source(&place, config, cx)?, place));
    }
    if let Some(gitlab) = &config.gitlab {
        tables.push((gitlab.gitlab(config, cx)?, "gitlab".into()));
    }
    if let Some(github) = &config.github {
        tables.push((github.github(config, cx)?, "github".into()));
    }
    if let Some(local) = &config.local_bearer {
        tables.push((local.source(config, cx)?, "local_bearer".into()));
    }
    check_apart(&tables, config, cx)?;
    Ok(tables.into_iter().map(|(source, _)| source).collect())
}

/// Adds the sources one by one, so that a clash of names is reported in the table that brings it.
fn check_apart(tables: &[(Source, String)], config: &Config, cx: &mut Context) -> Result<(), UsageError> {
    let mut all = seats::sources(config, cx)?;
    for (source, place) in tables {
        all.push(source.clone());
        let sources = Sources::new(all.clone()).shared_names(config.shared_names).accept([source.name()]);
        AuthenticateLayer::from_sources(sources).map_err(|error| cx.locate_error(place, error))?;
    }
    Ok(())
}
