//! Reading a trusted proxy's headers. Each proxy appends to what it was sent, so they are read from the
//! right, and no further than trusted proxies wrote.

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

    /// `peer` is trusted.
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

    /// Most proxies write one family of headers and pass on the client's other one. Nothing shows which is
    /// which, so only what both say is believed.
    fn shared_with(self, other: Self) -> Option<Self> {
        (self.address == other.address).then(|| Self {
            scheme: self.scheme.filter(|_| self.scheme == other.scheme),
            host: self.host.filter(|_| self.host == other.host),
            ..Self::of(self.address)
        })
    }
}

/// `name`, `name:port`, `[v6]` or `[v6]:port`. The brackets stay.
pub(super) fn split_port(authority: &str) -> Option<(&str, Option<u16>)> {
    match authority
        .rsplit_once(':')
        .filter(|_| !authority.ends_with(']'))
    {
        Some((name, digits)) => Some((name, Some(port(digits)?))),
        None => Some((authority, None)),
    }
}

/// Stops at a hop that cannot be read: skipping it would lead into the client's part.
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

/// Last line first. As bytes, since the client's part of a line need not be text.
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

fn items<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    lines(headers, name).flat_map(|line| line.rsplit(|&byte| byte == b','))
}

/// From the right, so that a quote which the client left open cannot swallow the proxy's element.
fn split_outside_quotes(bytes: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let mut quoted = false;
    bytes.rsplit(move |&byte| {
        quoted ^= byte == b'"';
        byte == separator && !quoted
    })
}

/// One element of RFC 7239's `Forwarded`.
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
        let slot = found
            .iter_mut()
            .find(|(known, _)| name.eq_ignore_ascii_case(known));
        if value.contains('"') || slot.is_some_and(|(_, slot)| slot.replace(value).is_some()) {
            return None;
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

/// With or without a port, which RFC 7239 lets a proxy obfuscate as `_name`.
fn address(node: &str) -> Option<IpAddr> {
    let bare = || {
        let name = match node.rsplit_once(":_") {
            Some((name, _)) => name,
            None => split_port(node)?.0,
        };
        match name.strip_prefix('[') {
            Some(rest) => rest.strip_suffix(']')?.parse().ok().map(IpAddr::V6),
            None => name.parse().ok().map(IpAddr::V4),
        }
    };
    node.parse()
        .ok()
        .or_else(bare)
        .map(|address: IpAddr| address.to_canonical())
}

fn port(digits: &str) -> Option<u16> {
    digits.parse().ok()
}

fn text(bytes: &[u8]) -> Option<&str> {
    (bytes.len() <= LONGEST_HOP).then(|| str::from_utf8(bytes.trim_ascii()).ok())?
}
