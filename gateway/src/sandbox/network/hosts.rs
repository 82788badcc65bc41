//! A route's list of hosts.

use url::Host;

/// The hosts that a route's processes may reach. An empty list allows none.
#[derive(Clone, Debug, PartialEq)]
pub struct HostList(Vec<Pattern>);

#[derive(Clone, Debug, PartialEq)]
enum Pattern {
    /// `*`
    Any,
    /// `*.example.org`, kept as `.example.org`.
    Below(String),
    Exact(Host),
}

/// How a list names a host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listed {
    /// By its exact name or address, so it may have any address.
    Exactly,
    /// By a wildcard, so it must have a public address.
    ByWildcard,
}

/// An entry of `network` that is no host.
#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} is not a host: write \"api.example.com\", \"*.example.org\" or \"*\", with no scheme, port or path"
)]
pub struct BadHost(String);

impl HostList {
    /// Parses the entries of a route's `network`.
    ///
    /// # Errors
    ///
    /// Fails on the first entry that is not a name, an IP address, `*.` before a name, or `*`.
    pub fn parse(entries: &[String]) -> Result<Self, BadHost> {
        let mut patterns = Vec::new();
        for entry in entries {
            let pattern = Pattern::parse(entry.trim());
            patterns.push(pattern.ok_or_else(|| BadHost(entry.clone()))?);
        }
        Ok(Self(patterns))
    }

    /// Says how the list names `host`, or `None` if it does not.
    pub fn find(&self, host: &Host) -> Option<Listed> {
        let mut listed = None;
        for pattern in &self.0 {
            match (pattern, host) {
                (Pattern::Exact(exact), _) if exact == host => return Some(Listed::Exactly),
                (Pattern::Below(suffix), Host::Domain(name)) if name.ends_with(suffix) => {
                    listed = Some(Listed::ByWildcard);
                }
                (Pattern::Any, _) => listed = Some(Listed::ByWildcard),
                _ => {}
            }
        }
        listed
    }
}

impl Pattern {
    fn parse(entry: &str) -> Option<Self> {
        if entry == "*" {
            return Some(Self::Any);
        }
        let Some(parent) = entry.strip_prefix("*.") else {
            return parse_host(entry).map(Self::Exact);
        };
        match parse_host(parent)? {
            Host::Domain(name) => Some(Self::Below(format!(".{name}"))),
            Host::Ipv4(_) | Host::Ipv6(_) => None,
        }
    }
}

/// Parses a name or address into one spelling: lower case, no final dot, and `0x7f.1` as an address.
///
/// A name may hold only letters, digits, `-` and `_`, so the resolver cannot read it differently than the list did.
pub fn parse_host(text: &str) -> Option<Host> {
    const LONGEST_NAME: usize = 253;
    if let Ok(address) = text.parse() {
        return Some(Host::Ipv6(address));
    }
    let name = match Host::parse(text.strip_suffix('.').unwrap_or(text)).ok()? {
        Host::Domain(name) => name,
        address => return Some(address),
    };
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_';
    let is_label = |label: &str| !label.is_empty() && label.bytes().all(is_allowed);
    if name.len() > LONGEST_NAME || !name.split('.').all(is_label) {
        return None;
    }
    Some(Host::Domain(name))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn find(list: &[&str], host: &str) -> Option<Listed> {
        let entries: Vec<String> = list.iter().map(ToString::to_string).collect();
        HostList::parse(&entries).unwrap().find(&parse_host(host)?)
    }

    #[test]
    fn a_host_is_listed_by_whole_labels_in_any_spelling() {
        let list = ["API.example.com", "*.example.org", "127.0.0.1", "::1"];
        for host in ["api.example.com", "Api.Example.Com.", "0x7f.1", "[::1]"] {
            assert_eq!(find(&list, host), Some(Listed::Exactly), "{host}");
        }
        for host in ["a.example.org", "a.b.example.org."] {
            assert_eq!(find(&list, host), Some(Listed::ByWildcard), "{host}");
        }
        for host in [
            "example.org",
            "notexample.org",
            ".example.org",
            "a.example.org.example.net",
            "a.api.example.com",
            "example.net\0.example.org",
            "example.net%00.example.org",
            "example.net .example.org",
            "example.net#.example.org",
            "",
        ] {
            assert_eq!(find(&list, host), None, "{host:?}");
        }
    }

    #[test]
    fn an_empty_list_allows_nothing_and_a_star_names_no_host_exactly() {
        assert_eq!(find(&[], "example.com"), None);
        assert_eq!(find(&["*"], "localhost"), Some(Listed::ByWildcard));
        assert_eq!(
            find(&["*", "localhost"], "localhost"),
            Some(Listed::Exactly)
        );
    }

    #[test]
    fn entries_that_are_not_hosts_are_refused() {
        for entry in [
            "",
            "https://example.com",
            "example.com:443",
            "example.com/a",
            "a*.example.com",
            "*.",
            "*.10.0.0.1",
            "10.0.0.0/8",
        ] {
            assert!(HostList::parse(&[entry.to_owned()]).is_err(), "{entry}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_parsed_host_reads_the_same_when_parsed_again(text in "[a-cX0-9x.:%\\[\\]\\x00 _é。-]{0,12}") {
            if let Some(host) = parse_host(&text) {
                prop_assert_eq!(parse_host(&host.to_string()), Some(host));
            }
        }
    }
}
