//! A route's signed assertion.

use seatgate::{AssertionKeys, AssertionLayer};
use secrecy::ExposeSecret;

use super::secret;
use crate::config::assertion::Assertion;
use crate::config::{Config, Context, HumanDuration};
use crate::error::UsageError;

/// The layer of `config.route[index]`, if that route asks for assertions.
pub(super) fn layer(
    config: &Config,
    index: usize,
    cx: &mut Context,
) -> Result<Option<AssertionLayer>, UsageError> {
    let (route, place) = (&config.route[index], format!("route.{index}"));
    if config.assertion.is_some() && !config.route.iter().any(|route| route.assertion) {
        return Err(cx.error(
            "assertion",
            "no route is signed: add assertion = true to a [[route]]",
        ));
    }
    if !route.assertion {
        let unused =
            "this route is not signed: add assertion = true, or take assertion_audience out";
        let error = |_| Err(cx.error(&format!("{place}.assertion_audience"), unused));
        return route.assertion_audience.as_ref().map_or(Ok(None), error);
    }
    let defaults = Assertion::default();
    let settings = config.assertion.as_ref().unwrap_or(&defaults);
    // As it is written, since that is what the backend's owner will copy. A query may hold a secret.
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
    if own.is_none() && config.secret_file.is_none() && config.secret_env.is_none() {
        let fix = "set secret_file, so that it survives a restart and replicas agree on it";
        tracing::warn!(fix, "assertions are signed with a random key");
    }
    let previous = secret::previous(config, cx)?.filter(|_| own.is_none());
    let signing = own.map_or_else(|| secret::load(config, cx), Ok)?;
    let file = settings.overlap_secret_file.as_deref();
    let env = settings.overlap_secret_env.as_deref();
    let overlap = cx.key("assertion.overlap_secret", file, env)?;
    AssertionKeys::new(signing.expose_secret())
        .and_then(|keys| {
            overlap
                .iter()
                .chain(&previous)
                .try_fold(keys, |keys, secret| keys.overlap(secret.expose_secret()))
        })
        .map_err(|error| cx.locate_error("assertion", error))
}
