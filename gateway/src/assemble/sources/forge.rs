//! The sources for GitLab and GitHub.

use seatgate::{GitHubVerifier, GitLabVerifier, GroupLookup, Source, Verifier};

use super::common;
use crate::assemble::sign_in;
use crate::config::providers::{ClaimNames, Forge};
use crate::config::{Config, Context};
use crate::error::UsageError;

/// The two builders have the same methods and no common trait.
macro_rules! source {
    ($table:ident, $verifier:ident, $name:literal, $default_url:literal, $config:ident, $cx:ident) => {{
        let groups = group_lookup($table, $name, $config);
        let clients = has_entries($table.admission().clients);
        let only = $table
            .admission()
            .groups
            .filter(|_| groups == GroupLookup::IfReadable);
        let mut is_new = false;
        let verifier = $cx.reuse(($table.verifier_key(), groups, only, clients), |cx| {
            is_new = true;
            let builder = $verifier::builder($table.url.as_deref().unwrap_or($default_url));
            only.into_iter()
                .fold(builder, |builder, entries| builder.only_groups(entries))
                .settings(common::settings(&$table.http(), $name, cx)?)
                .token_prefixes(&$table.token_prefixes)
                .groups(groups)
                .clients(clients)
                .numeric_ids(numeric_ids($table, $name, cx)?)
                .build()
                .map_err(|error| cx.locate_error($name, error))
        })?;
        if let Some(earlier) = $cx
            .succeed(($table.verdict_key(), groups, only, clients), &verifier)
            .filter(|_| is_new)
        {
            verifier.take_over(&earlier);
        }
        let provider = (&verifier).into();
        sign_in::extend(
            source($table, $name, verifier, $cx)?,
            provider,
            $config,
            $cx,
        )
    }};
}

pub fn gitlab(table: &Forge, config: &Config, cx: &mut Context) -> Result<Source, UsageError> {
    source!(
        table,
        GitLabVerifier,
        "gitlab",
        "https://gitlab.com",
        config,
        cx
    )
}

pub fn github(table: &Forge, config: &Config, cx: &mut Context) -> Result<Source, UsageError> {
    source!(
        table,
        GitHubVerifier,
        "github",
        "https://api.github.com",
        config,
        cx
    )
}

fn source(
    table: &Forge,
    name: &str,
    verifier: impl Verifier,
    cx: &Context,
) -> Result<Source, UsageError> {
    if table.admission().is_unset() && !verifier.is_public() {
        let fix = "list who may enter in allow_users or allow_groups, or set allow_anyone = true";
        tracing::warn!(
            source = name,
            fix,
            "a source has no allowlist, so every account there is admitted"
        );
    }
    Ok(
        common::source(&table.admission(), name, verifier, name, cx)?
            .reserve_token_prefixes(&table.token_prefixes),
    )
}

/// A rule may deny a group, so under a rule about groups a token cannot be allowed to hide them.
///
/// Such a rule does not start a look-up: it may be meant for another source, and here anyone may be
/// able to create a group of that name.
fn group_lookup(table: &Forge, name: &str, config: &Config) -> GroupLookup {
    let routes = config.route.iter().filter(|route| route.accepts(name));
    let has_rule = routes
        .flat_map(|route| &route.rule)
        .any(|rule| rule.asks_groups_of(name));
    match has_entries(table.admission().groups) {
        _ if table.read_groups => GroupLookup::Required,
        true if has_rule => GroupLookup::Required,
        true => GroupLookup::IfReadable,
        false if has_rule => {
            let fix = "set read_groups = true, or give the rule `sources` that leave this one out";
            tracing::warn!(
                source = name,
                fix,
                "a rule is about groups, and this source's are not read: if it denies, it holds for all callers here"
            );
            GroupLookup::Off
        }
        false => GroupLookup::Off,
    }
}

fn numeric_ids(table: &Forge, place: &str, cx: &Context) -> Result<bool, UsageError> {
    let Some(claims) = table.user_claim.as_ref().map(ClaimNames::names) else {
        return Ok(false);
    };
    if claims.is_empty()
        || claims
            .iter()
            .any(|claim| !matches!(claim.as_str(), "id" | "username" | "login"))
    {
        return Err(cx.error(
            &format!("{place}.user_claim"),
            r#"write ["username"] or ["id"]"#,
        ));
    }
    Ok(claims[0] == "id")
}

fn has_entries(list: Option<&[String]>) -> bool {
    list.is_some_and(|list| !list.is_empty())
}
