//! What every provider's source has: its HTTP settings, and who may enter.

use seatgate::{Admission, Allowlist, ProviderSettings, Source, Verifier};

use crate::config::providers::{AdmissionSettings, HttpSettings};
use crate::config::{Context, HumanDuration};
use crate::error::UsageError;

/// Turns a table's HTTP keys into the library's settings. `ca_pem` is the content of its `ca_file`.
pub fn settings(http: &HttpSettings, ca_pem: Option<String>) -> ProviderSettings {
    let mut settings = ProviderSettings::default();
    settings.ca_pem = ca_pem;
    settings.allow_http = http.allow_http;
    settings.cache_ttl = http.cache_ttl.map(|span| span.0);
    if let Some(HumanDuration(timeout)) = http.timeout {
        settings.timeout = timeout;
    }
    if let Some(HumanDuration(grace)) = http.stale_grace {
        settings.stale_grace = grace;
    }
    if let Some(count) = http.rejections_per_minute {
        settings.rejections_per_minute = count;
    }
    settings
}

/// Reads the `ca_file` of the provider's table at `place`, if it has one.
///
/// # Errors
///
/// Fails if the file cannot be read.
pub fn ca_pem(
    http: &HttpSettings,
    place: &str,
    cx: &mut Context,
) -> Result<Option<String>, UsageError> {
    cx.optional_text(&format!("{place}.ca_file"), http.ca_file.as_deref())
}

/// Builds the source `name` for the table at `place`, with its allowlist.
///
/// # Errors
///
/// Fails if anyone can get a token at the provider and the table does not say who may enter, or if
/// its keys contradict each other.
pub fn source(
    admission: &AdmissionSettings<'_>,
    name: &str,
    verifier: impl Verifier,
    place: &str,
    cx: &Context,
) -> Result<Source, UsageError> {
    let mut list = None;
    if !admission.is_unset() {
        list = Some(allowlist(admission, name, place, cx)?);
    }
    if verifier.is_public() && !list.as_ref().is_some_and(Admission::says_who_may_enter) {
        let fix = "say who may enter in allow_users, allow_groups or an issuer's require_claims, or set \
                   allow_anyone = true";
        let variables = "NEO_AUTH_ALLOWED_USERS or SEATGATE_ALLOW_ANYONE=true";
        let cause = match list {
            Some(_) => "anyone can get a token here, also with these clients and claims",
            None => "anyone can get a token here",
        };
        return Err(cx.error(
            place,
            format!("{cause}: {fix} (without a file: {variables})"),
        ));
    }
    let mut source = Source::new(name, verifier).user_prefix(admission.prefix);
    if let Some(list) = list {
        source = source.admission(list);
    }
    Ok(source)
}

/// Builds the allowlist. A list that is there but empty admits nobody, because taking the last name
/// off must not let everyone in.
fn allowlist(
    admission: &AdmissionSettings<'_>,
    name: &str,
    place: &str,
    cx: &Context,
) -> Result<Allowlist, UsageError> {
    let users = admission.users.unwrap_or_default();
    let groups = admission.groups.unwrap_or_default();
    let clients = admission.clients.unwrap_or_default();
    let claims = admission.claims.as_deref().unwrap_or_default();
    let has_people = !users.is_empty() || !groups.is_empty();
    let is_emptied =
        admission.users.or(admission.groups).is_some() || (clients.is_empty() && claims.is_empty());
    let people = match admission.anyone {
        Some(true) if has_people => {
            let message =
                "allow_anyone contradicts allow_users and allow_groups: keep one or the other";
            return Err(cx.error(&format!("{place}.allow_anyone"), message));
        }
        Some(true) => Allowlist::anyone(),
        _ if !has_people && is_emptied => {
            let fix = "fill allow_users or allow_groups, or set allow_anyone = true";
            tracing::warn!(
                source = name,
                fix,
                "a source's allowlist is empty, so it admits nobody"
            );
            return Ok(Allowlist::default());
        }
        _ => Allowlist::default().users(users).groups(groups),
    };
    let mut list = people.clients(clients);
    for (claim, values) in claims {
        list = list.claim(*claim, values);
    }
    Ok(list)
}
