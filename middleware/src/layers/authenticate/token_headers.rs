//! Headers that may carry a token in place of `Authorization`.

use http::{HeaderMap, HeaderName};

use crate::base::error::ConfigError;
use crate::base::headers::is_spelling_of;

/// Parses the configured `names`. It refuses a header that HTTP or MCP already gives a meaning.
pub(crate) fn parse(
    names: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<Vec<HeaderName>, ConfigError> {
    let mut headers = Vec::new();
    for name in names {
        let name = name.as_ref();
        match name.trim().parse::<HeaderName>() {
            Ok(header) if !has_another_use(header.as_str()) => headers.push(header),
            _ => {
                let message = format!(
                    "{name:?} cannot carry a token: name a header with no other use, such as \
                     \"X-Api-Key\"; Authorization is always read"
                );
                return Err(ConfigError::new("token_headers", message));
            }
        }
    }
    Ok(headers)
}

/// Removes the headers `names`, in every spelling that a backend could take for them.
pub(super) fn remove(headers: &mut HeaderMap, names: &[HeaderName]) {
    for name in names {
        while let Some(spelling) = headers
            .keys()
            .find(|key| is_spelling_of(key, name))
            .cloned()
        {
            headers.remove(spelling);
        }
    }
}

fn has_another_use(name: &str) -> bool {
    let standard = [
        "accept",
        "authorization",
        "connection",
        "cookie",
        "host",
        "last-event-id",
        "origin",
    ];
    standard.contains(&name) || name.starts_with("mcp-") || name.starts_with("content-")
}
