//! Builds the source for a local bearer token.

use seatgate::{LocalBearerVerifier, Source};
use secrecy::ExposeSecret;

use crate::config::providers::LocalBearer;
use crate::config::{Config, Context};
use crate::error::UsageError;

const NAME: &str = "local";
const PLACE: &str = "local_bearer";

/// Builds the source of `[local_bearer]`.
///
/// # Errors
///
/// Fails if the gateway listens off loopback, or on a mistake in the table.
pub fn source(
    table: &LocalBearer,
    config: &Config,
    cx: &mut Context,
) -> Result<Source, UsageError> {
    if !config.listen.ip().is_loopback() {
        let fix = r#"set listen = "127.0.0.1:8080", or give each caller a seat"#;
        return Err(cx.error(
            PLACE,
            format!("a local bearer token is for loopback only: {fix}"),
        ));
    }
    if table.user.is_none()
        && config
            .route
            .iter()
            .any(|route| route.accepts(NAME) && route.profile().is_some())
    {
        return Err(cx.error(
            PLACE,
            r#"the memory-core profile needs a name to stamp: add user = "me""#,
        ));
    }
    let token = cx
        .secret(
            "local_bearer.token",
            table.token_file.as_deref(),
            table.token_env.as_deref(),
        )?
        .ok_or_else(|| cx.error(PLACE, "there is no token: add token_file or token_env"))?;
    let locate = |error| cx.locate_error(PLACE, error);
    let mut verifier = LocalBearerVerifier::new(token.expose_secret()).map_err(locate)?;
    if let Some(user) = &table.user {
        verifier = verifier.user(user).map_err(locate)?;
    }
    Ok(Source::new(NAME, verifier).user_prefix(&table.user_prefix))
}
