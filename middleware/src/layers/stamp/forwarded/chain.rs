//! Reads a trusted proxy's forwarding headers. Each proxy appends to what it was sent, so the
//! headers are read from the right, and only as far as trusted proxies wrote them.

use std::net::IpAddr;

use http::header::FORWARDED;
use http::{HeaderMap, HeaderName};

use super::{X_FOR, X_HOST, X_PORT, X_PROTO};

const MOST_HOPS: usize = 32;
const LONGEST_HOP: usize = 1024;

/// What a proxy says of its client.
#[derive(Clone, Copy, Debug)]
pub(super) struct ForwardedHop<'a> {
    pub address: IpAddr,
    pub scheme: Option<&'a str>,
    pub host: Option<&'a str>,
    pub port: Option<u16>,
}

impl<'a> ForwardedHop<'a> {
    pub fn of(address: IpAddr) -> Self {
        Self {
            address,
            scheme: None,
            host: None,
            port: None,
        }
    }

    /// Reads what the trusted proxy `peer` says of the client, in `Forwarded` or in
    /// `X-Forwarded-*`.
    pub fn read(headers: &'a HeaderMap, peer: IpAddr, trusts: impl Fn(IpAddr) -> bool) -> Self {
        let standard = || {
            let hops = lines(headers, &FORWARDED).flat_map(|line| split_outside_quotes(line, b','));
            walk(peer, hops, element, &trusts)
        };
        let customary = || {
            let last = |name| text(items(headers, name).next()?);
            let hop = |item: &'a [u8]| address(text(item)?).map(Self::of);
            Self {
                address: walk(peer, items(headers, &X_FOR), hop, &trusts).address,
                scheme: last(&X_PROTO),
                host: last(&X_HOST),
                port: last(&X_PORT).and_then(port),
            }
        };
        match (headers.contains_key(FORWARDED), headers.contains_key(X_FOR)) {
            (false, _) => customary(),
            (true, false) => standard(),
            (true, true) => standard()
                .shared_with(customary())
                .unwrap_or(Self::of(peer)),
        }
    }

    /// Returns what both hops agree on, or `None` if their addresses differ.
    ///
    /// Most proxies write one family of headers, and pass on what the client sent in the other.
    /// Nothing shows which is which.
    fn shared_with(self, other: Self) -> Option<Self> {
        if self.address != other.address {
            return None;
        }
        let mut shared = Self::of(self.address);
        if self.scheme == other.scheme {
            shared.scheme = self.scheme;
        }
        if self.host == other.host {
            shared.host = self.host;
        }
        Some(shared)
    }
}

/// Splits `name`, `name:port`, `[v6]` or `[v6]:port` into the host, with any brackets, and the
/// port. It returns `None` if the port is not a number.
pub(super) fn split_port(authority: &str) -> Option<(&str, Option<u16>)> {
    match authority.rsplit_once(':') {
        Some((name, digits)) if !authority.ends_with(']') => Some((name, Some(port(digits)?))),
        _ => Some((authority, None)),
    }
}

/// Follows `hops`, nearest first, and returns the first that is not a trusted proxy. It stops
/// before a hop that cannot be parsed, since the hops beyond it may have been written by the
/// client.
fn walk<'a>(
    peer: IpAddr,
    hops: impl Iterator<Item = &'a [u8]>,
    parse: impl Fn(&'a [u8]) -> Option<ForwardedHop<'a>>,
    trusts: impl Fn(IpAddr) -> bool,
) -> ForwardedHop<'a> {
    let mut nearest = ForwardedHop::of(peer);
    for hop in hops.take(MOST_HOPS).map_while(parse) {
        nearest = hop;
        if !trusts(hop.address) {
            break;
        }
    }
    nearest
}

/// Returns the values of the header `name`, last first. They are bytes, since the client's part of
/// a line need not be text.
fn lines<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    headers
        .get_all(name)
        .into_iter()
        .rev()
        .map(|line| line.as_bytes())
}

/// Returns the comma-separated items of the header `name`, last first.
fn items<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    lines(headers, name).flat_map(|line| line.rsplit(|&byte| byte == b','))
}

/// Splits `bytes` at each `separator` outside quotes. It works from the right, so that a quote
/// which the client left open cannot hide the proxy's element.
fn split_outside_quotes(bytes: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let mut quoted = false;
    bytes.rsplit(move |&byte| {
        quoted ^= byte == b'"';
        byte == separator && !quoted
    })
}

/// Parses one element of RFC 7239's `Forwarded`, such as `for=192.0.2.1;proto=https`.
fn element(bytes: &[u8]) -> Option<ForwardedHop<'_>> {
    // No address, scheme or host needs an escape, and an escaped quote would have misled the split.
    if text(bytes)?.contains('\\') {
        return None;
    }
    let mut found = [("for", None), ("proto", None), ("host", None)];
    for pair in split_outside_quotes(bytes, b';').filter(|pair| !pair.trim_ascii().is_empty()) {
        let (name, value) = text(pair)?.split_once('=')?;
        let value = value
            .strip_prefix('"')
            .and_then(|rest| rest.strip_suffix('"'))
            .unwrap_or(value);
        if value.contains('"') {
            return None;
        }
        for (known, slot) in &mut found {
            if name.eq_ignore_ascii_case(known) {
                // A parameter that is given twice is ambiguous.
                if slot.is_some() {
                    return None;
                }
                *slot = Some(value);
            }
        }
    }
    let [node, scheme, host] = found.map(|(_, value)| value);
    Some(ForwardedHop {
        address: address(node?)?,
        scheme,
        host,
        port: None,
    })
}

/// Parses an address, with or without a port. RFC 7239 lets a proxy obfuscate the port as `_name`.
fn address(node: &str) -> Option<IpAddr> {
    if let Ok(address) = node.parse::<IpAddr>() {
        return Some(address.to_canonical());
    }
    let name = match node.rsplit_once(":_") {
        Some((name, _)) => name,
        None => split_port(node)?.0,
    };
    let address = match name.strip_prefix('[') {
        Some(rest) => IpAddr::V6(rest.strip_suffix(']')?.parse().ok()?),
        None => IpAddr::V4(name.parse().ok()?),
    };
    Some(address.to_canonical())
}

fn port(digits: &str) -> Option<u16> {
    digits.parse().ok()
}

fn text(bytes: &[u8]) -> Option<&str> {
    if bytes.len() > LONGEST_HOP {
        return None;
    }
    str::from_utf8(bytes.trim_ascii()).ok()
}
