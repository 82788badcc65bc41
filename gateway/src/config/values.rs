//! Values that are written with a unit, or in a form of their own.

use std::net::SocketAddr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

const LONGEST_DURATION: Duration = Duration::from_secs(366 * 24 * 60 * 60);

/// A length of time such as `"30s"`, of at most a year.
#[derive(Clone, Copy, Debug, PartialEq, Eq, JsonSchema)]
#[schemars(extend("pattern" = r"^\s*(0|([0-9.]+\s*[a-zA-Zµ]+\s*)+)\s*$"))]
pub struct HumanDuration(#[schemars(with = "String")] pub Duration);

/// A number of bytes such as `"4MiB"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, JsonSchema)]
#[schemars(extend("type" = ["string", "integer"]))]
pub struct ByteSize(#[schemars(with = "String")] pub usize);

impl<'de> Deserialize<'de> for HumanDuration {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let expected =
            r#"a time of at most a year, with its unit and in quotes, such as "30s", "5m" or "1h""#;
        parse_text(deserializer, expected, |text| {
            humantime::parse_duration(text)
                .ok()
                .filter(|span| *span <= LONGEST_DURATION)
        })
        .map(Self)
    }
}

impl<'de> Deserialize<'de> for ByteSize {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let expected = r#"a size such as "512KiB" or "4MiB""#;
        parse_text(deserializer, expected, |text| {
            parse_size::parse_size(text).ok()?.try_into().ok()
        })
        .map(Self)
    }
}

/// Deserializes an IP address with a port.
///
/// # Errors
///
/// Fails on any other value, with an example of the right form.
pub fn address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SocketAddr, D::Error> {
    let expected = r#"an IP address and a port, such as "127.0.0.1:8080" or "[::]:8080""#;
    parse_text(deserializer, expected, |text| text.parse().ok())
}

/// Deserializes an [`address`] for an optional key.
///
/// # Errors
///
/// Fails on any other value, with an example of the right form.
pub fn some_address<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<SocketAddr>, D::Error> {
    address(deserializer).map(Some)
}

/// Deserializes any TOML value by passing its text to `parse`. If that returns `None`, the error
/// says that `expected` should be written.
fn parse_text<'de, D: Deserializer<'de>, T>(
    deserializer: D,
    expected: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<T, D::Error> {
    let value = toml::Value::deserialize(deserializer)?;
    let parsed = parse(value.as_str().unwrap_or(&value.to_string()).trim());
    parsed.ok_or_else(|| D::Error::custom(format!("{value} will not do here: write {expected}")))
}
