//! Finds what the audit trail last recorded about a user.

use crate::config::{Config, Context};
use crate::operator::journal;
use crate::trail::{self, Line};

/// What a user's latest audit line says about them.
#[derive(Default)]
pub struct Latest {
    pub time: Option<String>,
    pub source: String,
    pub groups: Vec<String>,
    pub scopes: Vec<String>,
    pub client: Option<String>,
    pub provider_scopes: Option<Vec<String>>,
    pub unknown: Vec<String>,
    pub has_groups: bool,
}

impl Latest {
    /// Reads the audit line in `bytes`, if they are one.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let line: Line<'_> = serde_json::from_slice(bytes).ok()?;
        let has_groups = line.groups.is_some();
        let mut unknown = Line::list(line.unknown).unwrap_or_default();
        if !has_groups {
            unknown.push("groups".to_owned());
        }
        Some(Self {
            time: line.time.get().map(str::to_owned),
            source: line.source.to_string(),
            groups: Line::list(line.groups).unwrap_or_default(),
            scopes: Line::list(line.scopes).unwrap_or_default(),
            provider_scopes: Line::list(line.provider_scopes),
            client: line.client.get().map(str::to_owned),
            unknown,
            has_groups,
        })
    }
}

/// Finds the latest request of `user` in the audit files, starting with the newest file.
pub fn latest_line(
    user: &str,
    source: Option<&str>,
    config: &Config,
    cx: &Context,
) -> anyhow::Result<Latest> {
    let mut bytes = Vec::new();
    let quoted = serde_json::to_string(user)?;
    for file in journal::files(config, cx).into_iter().rev() {
        trail::read(&[file], &quoted, |line, text| {
            if line.rule_name() == user
                && line.issuer.is_some()
                && !line.event.is_some()
                && source.is_none_or(|name| *line.source == *name)
            {
                text.clone_into(&mut bytes);
            }
            Ok(())
        })?;
        if let Some(latest) = Latest::parse(&bytes) {
            return Ok(latest);
        }
    }
    Ok(Latest::default())
}
