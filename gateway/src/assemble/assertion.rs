//! Builds the layer that signs a route's assertions.

use seatgate::{AssertionKeys, AssertionLayer};
use secrecy::ExposeSecret;

use super::secret;
use crate::config::assertion::Assertion;
use crate::config::{Config, Context, HumanDuration};
use crate::error::UsageError;

/// Builds the layer of `config.route[index]`, if that route asks for assertions.
pub(super) fn layer(
    config: &Config,
    index: usize,
    cx: &mut Context,
) -> Result<Option<AssertionLayer>, UsageError> {
    let route = &config.route[index];
    let place = format!("route.{index}");
    if config.assertion.is_some() && !config.route.iter().any(|route| route.assertion) {
        return Err(cx.error(
            "assertion",
            "no route is signed: add assertion = true to a [[route]]",
        ));
    }
    if !route.assertion {
        if route.assertion_audience.is_some() {
            let message =
                "this route is not signed: add assertion = true, or take assertion_audience out";
            return Err(cx.error(&format!("{place}.assertion_audience"), message));
        }
        return Ok(None);
    }
    let defaults = Assertion::default();
    let settings = config.assertion.as_ref().unwrap_or(&defaults);
    // The default audience is the URL as it is written, since the backend's owner will copy that.
    // Its query is left out, because it may hold a secret.
    let upstream = route
        .upstream
        .trim()
        .split(['?', '#'])
        .next()
        .unwrap_or_default();
    let audience = route.assertion_audience.as_deref().unwrap_or(upstream);
    let mut layer =
        AssertionLayer::new(keys(settings, config, cx)?, &config.public_url(), audience)
            .map_err(|error| cx.locate_error(&place, error))?;
    if let Some(HumanDuration(lifetime)) = settings.lifetime {
        layer = layer
            .lifetime(lifetime)
            .map_err(|error| cx.locate_error("assertion", error))?;
    }
    Ok(Some(layer))
}

fn keys(
    settings: &Assertion,
    config: &Config,
    cx: &mut Context,
) -> Result<AssertionKeys, UsageError> {
    let own = cx.key(
        "assertion.secret",
        settings.secret_file.as_deref(),
        settings.secret_env.as_deref(),
    )?;
    if own.is_none() && !config.has_secret() {
        let fix = "set secret_file, so that it survives a restart and replicas agree on it";
        tracing::warn!(fix, "assertions are signed with a random key");
    }
    let (signing, previous) = match own {
        Some(own) => (own, None),
        None => (secret::load(config, cx)?, secret::previous(config, cx)?),
    };
    let file = settings.overlap_secret_file.as_deref();
    let env = settings.overlap_secret_env.as_deref();
    let overlap = cx.key("assertion.overlap_secret", file, env)?;

    let locate = |error| cx.locate_error("assertion", error);
    let mut keys = AssertionKeys::new(signing.expose_secret()).map_err(locate)?;
    for secret in overlap.iter().chain(&previous) {
        keys = keys.overlap(secret.expose_secret()).map_err(locate)?;
    }
    Ok(keys)
}
