//! Where a route gets the tokens with which its upstream acts as the caller.

use seatgate::OidcVerifier;
use seatgate::sign_in::SignIn;
use seatgate::upstream_token::{Exchange, TokenSource};
use secrecy::ExposeSecret;

use crate::config::upstream::TokenKind;
use crate::config::{Config, Context};
use crate::error::UsageError;

/// The verifier of each `[[oidc]]`, in their order.
#[derive(Clone, Default)]
pub(super) struct Issuers(pub Vec<OidcVerifier>);

/// Builds the source of upstream tokens for `config.route[index]`, if it has `upstream_token`.
pub(super) fn source(
    config: &Config,
    index: usize,
    cx: &mut Context,
) -> Result<Option<TokenSource>, UsageError> {
    let route = &config.route[index];
    let place = &format!("route.{index}.upstream_token");
    let Some(table) = &route.upstream_token else {
        return Ok(None);
    };
    if table.is_connection() {
        return Ok(None);
    }
    let sign_in = cx.first::<SignIn>();
    let mut exchange = if table.kind == TokenKind::OnBehalfOf {
        Exchange::on_behalf_of()
    } else {
        Exchange::rfc8693()
    };
    exchange = exchange.scopes(&table.scopes);
    if let Some(audience) = &table.audience {
        exchange = exchange.audience(audience);
    }
    let source = match (table.kind, &sign_in) {
        (TokenKind::Provider, None) => {
            return Err(cx.error(
                place,
                "the provider's token comes from signing in: add [sign_in]",
            ));
        }
        (TokenKind::Provider, Some(sign_in)) => TokenSource::provider(sign_in),
        _ => TokenSource::exchange(with_issuers(exchange, config, index, cx)?, sign_in.as_ref()),
    };
    let source = source.map_err(|error| cx.locate_error(place, error))?;
    let issuers: Vec<_> = config
        .oidc
        .iter()
        .map(|table| (table.issuer.clone(), table.client_id.clone()))
        .collect();
    let key = (route.path.clone(), table.clone(), issuers);
    if let Some(earlier) = cx.parts.succeed(key, source.clone()) {
        source.take_over(&earlier);
    }
    Ok(Some(source))
}

/// Adds each issuer that the route accepts to `exchange`. The client there is the one in the
/// issuer's table, or else that of `[sign_in]`.
fn with_issuers(
    mut exchange: Exchange,
    config: &Config,
    index: usize,
    cx: &mut Context,
) -> Result<Exchange, UsageError> {
    let Issuers(verifiers) = cx.first().unwrap_or_default();
    for (at, (table, verifier)) in config.oidc.iter().zip(verifiers).enumerate() {
        if !config.route[index].accepts(&table.name) {
            continue;
        }
        let sign_in = config
            .sign_in
            .as_ref()
            .filter(|it| it.source(config, cx).is_ok_and(|name| name == table.name));
        let (place, id, file, env) = match (&table.client_id, sign_in) {
            (Some(id), _) => (
                format!("oidc.{at}"),
                id,
                &table.client_secret_file,
                &table.client_secret_env,
            ),
            (None, Some(it)) => (
                "sign_in".to_owned(),
                &it.client_id,
                &it.client_secret_file,
                &it.client_secret_env,
            ),
            (None, None) => continue,
        };
        let secret = cx.secret(
            &format!("{place}.client_secret"),
            file.as_deref(),
            env.as_deref(),
        )?;
        exchange = exchange.issuer(
            &table.name,
            &verifier,
            id.trim(),
            secret.as_ref().map(ExposeSecret::expose_secret),
        );
    }
    Ok(exchange)
}
