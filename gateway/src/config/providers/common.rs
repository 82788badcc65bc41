//! The keys that every provider's table has.

use std::path::PathBuf;

use crate::config::HumanDuration;

/// Declares a table with the common keys after its own. Serde's `flatten` would lose the line of an error
/// and the list of valid keys.
macro_rules! provider_table {
    (pub struct $name:ident { $($(#[$attribute:meta])* $field:ident: $kind:ty,)* }) => {
        #[derive(Clone, Debug, PartialEq, serde::Deserialize, schemars::JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $($(#[$attribute])* pub $field: $kind,)*
            /// The authorities to trust, as PEM.
            ca_file: Option<std::path::PathBuf>,
            /// Permits plain HTTP off loopback.
            #[serde(default)]
            allow_http: bool,
            /// How long one call to the provider may take.
            timeout: Option<$crate::config::HumanDuration>,
            /// How long a verdict is kept.
            cache_ttl: Option<$crate::config::HumanDuration>,
            /// How long a verdict outlasts an outage.
            stale_grace: Option<$crate::config::HumanDuration>,
            /// How many bad tokens a minute may each cause a call to the provider.
            rejections_per_minute: Option<u32>,
            /// The users who may enter.
            allow_users: Option<Vec<String>>,
            /// The groups whose members may enter.
            allow_groups: Option<Vec<String>>,
            /// The OAuth clients whose tokens are taken.
            allow_clients: Option<Vec<String>>,
            /// Admits everyone whom the provider knows.
            allow_anyone: Option<bool>,
            /// The text that is put before each user id.
            #[serde(default)]
            user_prefix: String,
        }

        impl $name {
            /// Returns the table without the keys that say who may enter. The verifier is built from the rest, so
            /// an allowlist can change without losing its cache.
            pub fn without_admission(&self) -> Self {
                Self {
                    allow_users: None,
                    allow_groups: None,
                    allow_clients: None,
                    allow_anyone: None,
                    user_prefix: String::new(),
                    ..self.clone()
                }
            }

            /// Returns the table without the keys on which no verdict depends. While the rest stays the same, a new
            /// verifier can start with the old one's verdicts.
            pub fn without_admission_and_times(&self) -> Self {
                Self {
                    timeout: None,
                    cache_ttl: None,
                    stale_grace: None,
                    rejections_per_minute: None,
                    ..self.without_admission()
                }
            }

            /// Returns the keys that say how the provider is reached.
            pub fn http(&self) -> super::common::HttpSettings {
                super::common::HttpSettings {
                    ca_file: self.ca_file.clone(),
                    allow_http: self.allow_http,
                    timeout: self.timeout,
                    cache_ttl: self.cache_ttl,
                    stale_grace: self.stale_grace,
                    rejections_per_minute: self.rejections_per_minute,
                }
            }

            /// Returns the keys that say who may enter.
            pub fn admission(&self) -> super::common::AdmissionSettings<'_> {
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
    /// Each required claim, with the values that are accepted.
    pub claims: Option<Vec<(&'a str, Vec<String>)>>,
    pub anyone: Option<bool>,
    pub prefix: &'a str,
}

impl AdmissionSettings<'_> {
    /// Whether no key says who may enter.
    pub fn is_unset(&self) -> bool {
        self.users.or(self.groups).or(self.clients).is_none()
            && self.claims.is_none()
            && self.anyone.is_none()
    }
}
