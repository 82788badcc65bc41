//! Turns Memory Core's environment variables into a configuration.

use std::collections::BTreeMap;

use toml::{Table, toml};

use crate::error::UsageError;

const MODES: &str = "oidc, gitlab-pat, github-pat, local-bearer or seat-token";
const PIN: &str = "NEO_AUTH_PIN_FIRST_PROVIDER_SUBJECT";
/// A setting with one of these in its name narrows who may enter.
const NARROWING: [&str; 6] = ["ALLOW", "DENY", "DENIED", "BLOCK", "REQUIRE", "_PIN_"];

/// Returns the configuration that Memory Core's variables describe, as TOML, or `None` without
/// `SEATGATE_UPSTREAM`. Secrets stay in their variables.
///
/// # Errors
///
/// Fails on an invalid value, and on a variable that narrows who may enter and cannot be honoured.
pub fn from_environment() -> Result<Option<String>, UsageError> {
    let mut env = EnvVars::read()?;
    let Some(upstream) = env.take("SEATGATE_UPSTREAM") else {
        return Ok(None);
    };
    let mut route = toml! { path = "/mcp" upstream = upstream profile = "memory-core" };
    if let Some(tenants) = env.take("SEATGATE_TENANTS") {
        if !matches!(tenants.as_str(), "private" | "shared") {
            return Err(UsageError::new(format!(
                "SEATGATE_TENANTS is {tenants:?}: set it to private or shared"
            )));
        }
        route.insert("tenants".into(), tenants.into());
    }
    env.copy_list("SEATGATE_TRUST_TOOLS", &mut route, "trust_tools");
    let mut config = Table::new();
    env.copy("SEATGATE_LISTEN", &mut config, "listen");
    env.copy("SEATGATE_ADMIN_LISTEN", &mut config, "admin_listen");
    env.copy_list("SEATGATE_TRUSTED_PROXIES", &mut config, "trusted_proxies");
    env.copy_list("NEO_MCP_ALLOWED_HOSTS", &mut config, "allowed_hosts");
    env.copy_list("NEO_FLEET_COCKPIT_ORIGIN", &mut config, "allowed_origins");
    if let Some(url) = env.take("NEO_PUBLIC_URL") {
        let public = url.trim_end_matches('/');
        let base = public
            .strip_suffix("/mcp")
            .filter(|base| !base.ends_with('/'))
            .unwrap_or(public);
        config.insert("public_url".into(), base.into());
        route.insert(
            "audiences".into(),
            vec![format!("{base}/mcp"), public.into(), format!("{public}/")].into(),
        );
    }
    config.insert("route".into(), vec![route].into());

    let mode = env.take("NEO_AUTH_MODE").unwrap_or_else(|| "oidc".into());
    match mode.as_str() {
        "oidc" => config.insert("oidc".into(), vec![oidc(&mut env)?].into()),
        "gitlab-pat" => config.insert(
            "gitlab".into(),
            forge(&mut env, "NEO_AUTH_GITLAB_API_BASE_URL", false)?.into(),
        ),
        "github-pat" => config.insert(
            "github".into(),
            forge(&mut env, "NEO_AUTH_GITHUB_API_BASE_URL", true)?.into(),
        ),
        "local-bearer" => config.insert("local_bearer".into(), local(&mut env)?.into()),
        "seat-token" => config.insert("seats".into(), seats(&mut env).into()),
        _ => {
            return Err(UsageError::new(format!(
                "NEO_AUTH_MODE is {mode:?}: set it to {MODES}"
            )));
        }
    };
    env.report_the_rest(&mode)?;
    Ok(Some(config.to_string()))
}

fn oidc(env: &mut EnvVars) -> Result<Table, UsageError> {
    let mut table = toml! { validate = "introspect" client_auth = "form" adopt_issuer = true };
    let issuer = match env.take("NEO_AUTH_ISSUER_URL") {
        Some(issuer) => issuer,
        None => {
            let realm = keycloak_realm(env)?;
            table.insert(
                "introspection_url".into(),
                format!("{realm}/protocol/openid-connect/token/introspect").into(),
            );
            realm
        }
    };
    table.insert("issuer".into(), issuer.into());
    let client = env.take("NEO_OAUTH_CLIENT_ID").ok_or_else(|| {
        UsageError::new(
            "introspection needs a client: set NEO_OAUTH_CLIENT_ID and NEO_OAUTH_CLIENT_SECRET",
        )
    })?;
    table.insert("client_id".into(), client.into());
    if env.take("NEO_OAUTH_CLIENT_SECRET").is_some() {
        table.insert("client_secret_env".into(), "NEO_OAUTH_CLIENT_SECRET".into());
    }
    common(env, table)
}

/// Returns the URL of the Keycloak realm that the host, port and realm variables name.
fn keycloak_realm(env: &mut EnvVars) -> Result<String, UsageError> {
    let host = env.take("NEO_AUTH_HOST").ok_or_else(|| {
        let fix =
            format!("set NEO_AUTH_ISSUER_URL or NEO_AUTH_HOST, or set NEO_AUTH_MODE to {MODES}");
        UsageError::new(format!(
            "there is no credential source, so nobody could enter: {fix}"
        ))
    })?;
    let base = if host.contains("://") {
        host
    } else {
        let scheme = if matches!(host.as_str(), "localhost" | "127.0.0.1") {
            "http"
        } else {
            "https"
        };
        format!(
            "{scheme}://{host}:{}",
            env.number("NEO_AUTH_PORT")?.unwrap_or(8080)
        )
    };
    // Parsing drops a default port, as Keycloak does in its issuer.
    let base = url::Url::parse(&base).map_err(|_| {
        UsageError::new("NEO_AUTH_HOST and NEO_AUTH_PORT make no URL: give a host name and a port")
    })?;
    let realm = env
        .take("NEO_AUTH_REALM")
        .unwrap_or_else(|| "master".into());
    Ok(format!(
        "{}/realms/{realm}",
        base.as_str().trim_end_matches('/')
    ))
}

/// Returns the table of GitLab or GitHub, whose URL is in the variable `url`. `pins_by_default`
/// says whether Memory Core admits only the first caller in this mode unless it is told otherwise.
fn forge(env: &mut EnvVars, url: &str, pins_by_default: bool) -> Result<Table, UsageError> {
    let mut table = Table::new();
    env.copy(url, &mut table, "url");
    for (name, key, unit) in [
        ("NEO_AUTH_PAT_CACHE_TTL_SECONDS", "cache_ttl", "s"),
        ("NEO_AUTH_PAT_STALE_GRACE_SECONDS", "stale_grace", "s"),
        ("NEO_AUTH_PAT_VALIDATION_TIMEOUT_MS", "timeout", "ms"),
    ] {
        if let Some(number) = env.number(name)? {
            table.insert(key.to_owned(), format!("{number}{unit}").into());
        }
    }
    let table = common(env, table)?;
    let is_on_by_default = pins_by_default && !table.contains_key("allow_users");
    if env.flag(PIN)?.unwrap_or(is_on_by_default) {
        return Err(UsageError::new(format!(
            "{PIN} is on, as it is by default for github-pat, and ignoring it would admit more callers: set it to \
             false, and name who may enter in NEO_AUTH_ALLOWED_USERS"
        )));
    }
    Ok(table)
}

/// Adds the keys that every provider's table has.
fn common(env: &mut EnvVars, mut table: Table) -> Result<Table, UsageError> {
    env.copy_list("NEO_AUTH_ALLOWED_USERS", &mut table, "allow_users");
    env.copy_list("NEO_AUTH_ALLOWED_CLIENT_IDS", &mut table, "allow_clients");
    env.copy("SEATGATE_CA_FILE", &mut table, "ca_file");
    for (name, key) in [
        ("SEATGATE_ALLOW_HTTP", "allow_http"),
        ("SEATGATE_ALLOW_ANYONE", "allow_anyone"),
    ] {
        if env.flag(name)? == Some(true) {
            table.insert(key.into(), true.into());
        }
    }
    Ok(table)
}

fn local(env: &mut EnvVars) -> Result<Table, UsageError> {
    env.take("NEO_AUTH_LOCAL_BEARER_TOKEN").ok_or_else(|| {
        UsageError::new("local-bearer needs its token: set NEO_AUTH_LOCAL_BEARER_TOKEN")
    })?;
    // Behind a gateway, Memory Core serves nobody without a name.
    let user = env
        .take("NEO_AGENT_IDENTITY")
        .unwrap_or_else(|| "local".into());
    Ok(toml! { token_env = "NEO_AUTH_LOCAL_BEARER_TOKEN" user = user })
}

fn seats(env: &mut EnvVars) -> Table {
    let plane = env
        .take("NEO_PLANE_ID")
        .unwrap_or_else(|| "neo-local-canonical".into());
    let root = env
        .take("NEO_PLANE_DATA_ROOT")
        .unwrap_or_else(|| ".neo-ai-data".into());
    let registry = env.take("NEO_AUTH_SEAT_TOKEN_REGISTRY_PATH");
    let registry = registry.unwrap_or_else(|| format!("{root}/seat-tokens/registry.json"));
    toml! { plane = plane registry = registry }
}

/// The variables that have not been honoured yet. An empty one counts as unset.
struct EnvVars(BTreeMap<String, String>);

impl EnvVars {
    fn read() -> Result<Self, UsageError> {
        let mut variables = BTreeMap::new();
        for (name, value) in std::env::vars_os() {
            let name = name.to_string_lossy().into_owned();
            if name.starts_with("NEO_") || name.starts_with("SEATGATE_") {
                let value = value
                    .to_str()
                    .ok_or_else(|| UsageError::new(format!("{name} is not UTF-8 text")))?;
                variables.insert(name, value.trim().to_owned());
            }
        }
        variables.retain(|_, value| !value.is_empty());
        Ok(Self(variables))
    }

    fn take(&mut self, name: &str) -> Option<String> {
        self.0.remove(name)
    }

    fn copy(&mut self, name: &str, table: &mut Table, key: &str) {
        if let Some(value) = self.take(name) {
            table.insert(key.to_owned(), value.into());
        }
    }

    fn copy_list(&mut self, name: &str, table: &mut Table, key: &str) {
        if let Some(list) = self.take(name) {
            let items: Vec<&str> = list
                .split(',')
                .map(str::trim)
                .filter(|item| !item.is_empty())
                .collect();
            table.insert(key.into(), items.into());
        }
    }

    fn number(&mut self, name: &str) -> Result<Option<u32>, UsageError> {
        let parse = |text: String| {
            text.parse()
                .map_err(|_| UsageError::new(format!("{name} must be a whole number")))
        };
        self.take(name).map(parse).transpose()
    }

    fn flag(&mut self, name: &str) -> Result<Option<bool>, UsageError> {
        let parse = |text: String| match text.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Ok(true),
            "false" | "no" | "off" | "0" => Ok(false),
            _ => Err(UsageError::new(format!("{name} must be true or false"))),
        };
        self.take(name).map(parse).transpose()
    }

    /// Warns of each variable about authentication that was not used, and fails if ignoring one
    /// could admit more callers.
    fn report_the_rest(mut self, mode: &str) -> Result<(), UsageError> {
        // Reading the flag removes it, so it counts as unused only if it is on.
        if self.0.contains_key(PIN) && self.flag(PIN)? == Some(true) {
            self.0.insert(PIN.into(), "true".into());
        }
        for name in self.0.keys() {
            if !name.starts_with("NEO_AUTH_") && !name.starts_with("NEO_OAUTH_") {
                continue;
            }
            if NARROWING.iter().any(|word| name.contains(word)) {
                return Err(UsageError::new(format!(
                    "{name} is not honoured in {mode} mode, and ignoring it could admit more callers: unset it, \
                     or write a seatgate.toml"
                )));
            }
            tracing::warn!(variable = name, "{name} is not honoured in {mode} mode");
        }
        Ok(())
    }
}
