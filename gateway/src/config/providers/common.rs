//! The keys that every provider's table has.

use std::path::PathBuf;

use seatgate::{Admission, Allowlist, ProviderSettings, Source, Verifier};

use crate::config::{Context, HumanDuration, UsageError};

/// Declares a table with the common keys after its own. Serde's `flatten` would lose the line of an error
/// and the list of valid keys.
macro_rules! provider_table {
    (pub struct $name:ident { $($(#[$attribute:meta])* $field:ident: $kind:ty,)* }) => {
        #[derive(Debug, serde::Deserialize)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $($(#[$attribute])* $field: $kind,)*
            ca_file: Option<std::path::PathBuf>,
            #[serde(default)]
            allow_http: bool,
            timeout: Option<$crate::config::HumanDuration>,
            cache_ttl: Option<$crate::config::HumanDuration>,
            stale_grace: Option<$crate::config::HumanDuration>,
            rejections_per_minute: Option<u32>,
            allow_users: Option<Vec<String>>,
            allow_groups: Option<Vec<String>>,
            allow_clients: Option<Vec<String>>,
            allow_anyone: Option<bool>,
            #[serde(default)]
            user_prefix: String,
        }

        impl $name {
            /// Everything that the verifier is made from. Who may enter can change without losing its cache.
            fn verifier_key(&self) -> String {
                [$(format!("{:?}", self.$field),)* format!("{:?}", self.http())].join(" ")
            }

            fn http(&self) -> super::common::HttpSettings {
                super::common::HttpSettings {
                    ca_file: self.ca_file.clone(),
                    allow_http: self.allow_http,
                    timeout: self.timeout,
                    cache_ttl: self.cache_ttl,
                    stale_grace: self.stale_grace,
                    rejections_per_minute: self.rejections_per_minute,
                }
            }

            fn admission(&self) -> super::common::AdmissionSettings<'_> {
                super::common::AdmissionSettings {
                    users: self.allow_users.as_deref(),
                    groups: self.allow_groups.as_deref(),
                    clients: self.allow_clients.as_deref(),
                    claims: None,
                    anyone: self.allow_anyone,
                    prefix: &self.user_prefix,
                }
            }
        }
    };
}
pub(super) use provider_table;

/// How the provider is reached.
#[derive(Debug)]
pub struct HttpSettings {
    pub ca_file: Option<PathBuf>,
    pub allow_http: bool,
    pub timeout: Option<HumanDuration>,
    pub cache_ttl: Option<HumanDuration>,
    pub stale_grace: Option<HumanDuration>,
    pub rejections_per_minute: Option<u32>,
}

/// Who may enter, and under what name.
pub struct AdmissionSettings<'a> {
    pub users: Option<&'a [String]>,
    pub groups: Option<&'a [String]>,
    pub clients: Option<&'a [String]>,
    /// Each claim with the values that will do.
    pub claims: Option<Vec<(&'a str, Vec<String>)>>,
    pub anyone: Option<bool>,
    pub prefix: &'a str,
}

impl HttpSettings {
    pub fn settings(&self, place: &str, cx: &mut Context) -> Result<ProviderSettings, UsageError> {
        let mut settings = ProviderSettings::default();
        settings.ca_pem =
            self.ca_file.as_ref().map(|path| cx.text(&format!("{place}.ca_file"), path)).transpose()?;
        settings.allow_http = self.allow_http;
        settings.timeout = self.timeout.map_or(settings.timeout, |span| span.0);
        settings.cache_ttl = self.cache_ttl.map(|span| span.0);
        settings.stale_grace = self.stale_grace.map_or(settings.stale_grace, |span| span.0);
        settings.rejections_per_minute = self.rejections_per_minute.unwrap_or(settings.rejections_per_minute);
        Ok(settings)
    }
}

impl AdmissionSettings<'_> {
    pub fn is_unset(&self) -> bool {
        self.users.or(self.groups).or(self.clients).is_none()
            && self.claims.is_none()
            && self.anyone.is_none()
    }

    /// A list that is there but empty admits nobody: taking the last name off must not let everyone in.
    pub fn apply(
        &self,
        name: &str,
        verifier: impl Verifier,
        place: &str,
        cx: &Context,
    ) -> Result<Source, UsageError> {
        let allowlist = (!self.is_unset()).then(|| self.allowlist(name, place, cx)).transpose()?;
        if verifier.is_public() && !allowlist.as_ref().is_some_and(Admission::says_who_may_enter) {
            let fix = "say who may enter in allow_users, allow_groups or an issuer's require_claims, or set \
                       allow_anyone = true";
            let variables = "NEO_AUTH_ALLOWED_USERS or SEATGATE_ALLOW_ANYONE=true";
            let cause = match allowlist {
                Some(_) => "anyone can get a token here, also with these clients and claims",
                None => "anyone can get a token here",
            };
            return Err(cx.error(place, format!("{cause}: {fix} (without a file: {variables})")));
        }
        Ok(allowlist
            .into_iter()
            .fold(Source::new(name, verifier).user_prefix(self.prefix), Source::admission))
    }

    fn allowlist(&self, name: &str, place: &str, cx: &Context) -> Result<Allowlist, UsageError> {
        let [users, groups, clients] = [self.users, self.groups, self.clients].map(Option::unwrap_or_default);
        let claims = self.claims.as_deref().unwrap_or_default();
        let has_people = !users.is_empty() || !groups.is_empty();
        let is_emptied = self.users.or(self.groups).is_some() || (clients.is_empty() && claims.is_empty());
        let people = match self.anyone {
            Some(true) if has_people => {
                let message = "allow_anyone contradicts allow_users and allow_groups: keep one or the other";
                return Err(cx.error(&format!("{place}.allow_anyone"), message));
            }
            Some(true) => Allowlist::anyone(),
            _ if !has_people && is_emptied => {
                let fix = "fill allow_users or allow_groups, or set allow_anyone = true";
                tracing::warn!(source = name, fix, "a source's allowlist is empty, so it admits nobody");
                return Ok(Allowlist::default());
            }
            _ => Allowlist::default().users(users).groups(groups),
        };
        Ok(claims.iter().fold(people.clients(clients), |list, (claim, values)| list.claim(*claim, values)))
    }
}
