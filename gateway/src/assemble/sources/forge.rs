//! Builds the sources for GitLab and GitHub.

use seatgate::{GitHubVerifier, GitLabVerifier, GroupLookup, Source, Verifier};

use super::common;
use crate::assemble::sign_in;
use crate::config::providers::{ClaimNames, Forge};
use crate::config::{Config, Context};
use crate::error::UsageError;

/// What a verifier is built from. A reload keeps it while these stay the same.
#[derive(Clone, PartialEq)]
struct ForgeSettings {
    /// The table, without the keys that say who may enter.
    table: Forge,
    ca_pem: Option<String>,
    groups: GroupLookup,
    /// The only groups to look up, if no others can matter.
    only_groups: Option<Vec<String>>,
    reads_clients: bool,
    numeric_ids: bool,
}

impl ForgeSettings {
    fn read(
        table: &Forge,
        name: &str,
        config: &Config,
        cx: &mut Context,
    ) -> Result<Self, UsageError> {
        let groups = group_lookup(table, name, config);
        let mut only_groups = None;
        if groups == GroupLookup::IfReadable {
            only_groups = table.admission().groups.map(<[String]>::to_vec);
        }
        Ok(Self {
            table: table.without_admission(),
            ca_pem: common::ca_pem(&table.http(), name, cx)?,
            groups,
            only_groups,
            reads_clients: has_entries(table.admission().clients),
            numeric_ids: numeric_ids(table, name, cx)?,
        })
    }

    /// Returns the settings on which verdicts depend. While they stay, a new verifier takes over the old verdicts.
    fn of_verdicts(&self) -> Self {
        Self {
            table: self.table.without_admission_and_times(),
            ca_pem: None,
            ..self.clone()
        }
    }
}

/// Builds the source of `[gitlab]` or `[github]`. It is a macro because the two builders have the same methods and
/// no common trait.
macro_rules! source {
    ($table:ident, $verifier:ident, $name:literal, $default_url:literal, $config:ident, $cx:ident) => {{
        let settings = ForgeSettings::read($table, $name, $config, $cx)?;
        let of_verdicts = settings.of_verdicts();
        let verifier = $cx.parts.reuse(settings, |settings| {
            let table = &settings.table;
            let mut builder = $verifier::builder(table.url.as_deref().unwrap_or($default_url));
            if let Some(groups) = &settings.only_groups {
                builder = builder.only_groups(groups);
            }
            builder
                .settings(common::settings(&table.http(), settings.ca_pem.clone()))
                .token_prefixes(&table.token_prefixes)
                .groups(settings.groups)
                .clients(settings.reads_clients)
                .numeric_ids(settings.numeric_ids)
                .build()
        });
        let verifier = verifier.map_err(|error| $cx.locate_error($name, error))?;
        if let Some(earlier) = $cx.parts.succeed(of_verdicts, verifier.clone())
            && earlier != verifier
        {
            verifier.take_over(&earlier);
        }
        let source = source($table, $name, verifier.get(), $cx)?;
        sign_in::extend(source, (&*verifier).into(), $config, $cx)
    }};
}

/// Builds the source of `[gitlab]`.
///
/// # Errors
///
/// Fails on a mistake in the table, or in `[sign_in]` if people sign in here.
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

/// Builds the source of `[github]`.
///
/// # Errors
///
/// Fails on a mistake in the table, or in `[sign_in]` if people sign in here.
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

/// Decides whether callers' groups are looked up, and whether a token may hide them.
///
/// A rule may deny a group, so under a rule about groups a token cannot be allowed to hide them.
///
/// Such a rule does not start a look-up: it may be meant for another source, and here anyone may be
/// able to create a group of that name.
fn group_lookup(table: &Forge, name: &str, config: &Config) -> GroupLookup {
    let routes = config.route.iter().filter(|route| route.accepts(name));
    let has_rule = routes
        .flat_map(|route| &route.rule)
        .any(|rule| rule.asks_groups_of(name));
    let admits_by_group = has_entries(table.admission().groups);
    if table.read_groups || (admits_by_group && has_rule) {
        return GroupLookup::Required;
    }
    if admits_by_group {
        return GroupLookup::IfReadable;
    }
    if has_rule {
        let fix = "set read_groups = true, or give the rule `sources` that leave this one out";
        tracing::warn!(
            source = name,
            fix,
            "a rule is about groups, and this source's are not read: if it denies, it holds for all callers here"
        );
    }
    GroupLookup::Off
}

/// Whether `user_claim` asks for the account's numeric id as the user id.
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
