//! Finds settings that parse, but cannot work or are probably not what their author meant.

use super::route::RulesMode;
use super::{Config, Context, Route};
use crate::error::UsageError;

impl Config {
    /// Checks the settings against each other, and logs a warning for each likely mistake.
    ///
    /// # Errors
    ///
    /// Fails on the first combination that cannot work.
    pub fn review(&self, cx: &Context) -> Result<(), UsageError> {
        if self.public_url.is_none() && !self.listen.ip().is_loopback() {
            let fix =
                r#"add the URL that clients use, such as public_url = "https://mcp.example.com""#;
            return Err(cx.error(
                "listen",
                format!("listening off loopback needs public_url: {fix}"),
            ));
        }
        if self
            .admin_listen
            .is_some_and(|admin| admin == self.listen && admin.port() != 0)
        {
            return Err(cx.error(
                "admin_listen",
                "admin_listen is the same as listen: give it a port of its own",
            ));
        }
        if self.route.is_empty() {
            return Err(cx.error(
                "route",
                "there is no route: add a [[route]] with a path and an upstream",
            ));
        }
        for (index, route) in self.route.iter().enumerate() {
            self.review_route(index, route, cx)?;
        }
        Ok(())
    }

    fn review_route(&self, index: usize, route: &Route, cx: &Context) -> Result<(), UsageError> {
        let at = |key: &str, message: &str| cx.error(&format!("route.{index}.{key}"), message);
        if !route.path.starts_with('/') {
            return Err(at("path", r#"a path begins with a slash, such as "/mcp""#));
        }
        if let Some((key, message)) = route.upstream_mistake() {
            return Err(at(key, &message));
        }
        let authority = route.upstream.split('/').nth(2);
        if route.upstream_socket.is_none() && authority == Some(&self.listen.to_string()) {
            let message = "this is the gateway's own address: give the MCP server's";
            return Err(at("upstream", message));
        }
        if route.rules_mode == RulesMode::Report && route.rule.is_empty() {
            let message = "there are no rules to report on: add some, or drop this";
            return Err(at("rules_mode", message));
        }
        if route.rules_mode == RulesMode::Report && self.audit.is_none() {
            let message = "what would be denied is only counted: add [audit] to see it";
            tracing::warn!("{}", at("rules_mode", message));
        }
        if route.map_names.is_some() && route.profile().is_none() {
            let message = r#"only a profile maps names: add profile = "memory-core", or drop this"#;
            return Err(at("map_names", message));
        }
        if !route.required_scopes.is_empty() && self.oidc.is_empty() && self.sign_in.is_none() {
            let message = "only OIDC tokens are asked for scopes, and there is no [[oidc]]: use rules instead";
            tracing::warn!("{}", at("required_scopes", message));
        }
        let path = route.path.trim_end_matches('/');
        if route.path.len() > 1 && self.public_url().ends_with(path) {
            let message = format!(
                "clients must call {}: leave the route's path out of public_url",
                self.resource_url(route)
            );
            tracing::warn!("{}", cx.error("public_url", message));
        }
        Ok(())
    }
}

/// Returns the parser's `message` without the text that it quotes, which may be a secret, as in
/// `upstream_token = "..."`.
pub(super) fn without_value(message: &str) -> String {
    let quoted = message.strip_prefix("invalid type: string ");
    match quoted.and_then(|rest| rest.rsplit_once(", expected ")) {
        Some((_, kind)) if kind.starts_with("struct ") || kind == "a map" => {
            "invalid type: string, expected a table".to_owned()
        }
        Some((_, kind)) => format!("invalid type: string, expected {kind}"),
        None => message.to_owned(),
    }
}

/// Returns advice to append to the parser's `message` about `line`. It is empty if the message says
/// enough.
pub(super) fn hint(message: &str, line: &str) -> &'static str {
    let is_heading = line.trim_start().starts_with('[');
    if line.contains(['\u{a0}', '\u{201c}', '\u{201d}']) {
        "; the line has curly quotes or a no-break space, so type it again"
    } else if line.trim_start().starts_with('{') && message.contains("expected key") {
        "; this looks like JSON, and `seatgate import FILE` turns a client's JSON file into routes"
    } else if message.contains("expected a sequence") && is_heading {
        "; there can be several of these, so write the heading with double brackets, as in [[route]]"
    } else if message.contains("expected a sequence") && line.trim_start().starts_with("command") {
        r#"; write a list of the program and each argument, as in ["npx", "-y", "some-server"]"#
    } else if message.contains("expected a sequence") {
        r#"; write a list, as in ["one"]"#
    } else if message.starts_with("invalid") && line.trim_start().starts_with("[[") {
        "; there is only one of these, so write the heading with single brackets"
    } else {
        ""
    }
}
