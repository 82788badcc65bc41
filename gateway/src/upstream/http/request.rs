//! A request as it goes to the upstream.

use bytes::Bytes;
use http::header::{self, HeaderName};
use http::{HeaderMap, Method};
use seatgate::util::is_spelling_of;

/// Up to this size a body is copied behind its head, so that one write sends both.
const LARGEST_COPIED: usize = 16 << 10;

#[derive(Default)]
pub(super) struct Outgoing {
    start: Vec<u8>,
    rest: Bytes,
}

/// What every request to one upstream has.
pub(super) struct Envelope {
    /// The operator's headers, which replace a client's.
    pub own: HeaderMap,
    /// Those and `Host`, as lines.
    lines: Vec<u8>,
}

impl Envelope {
    pub fn new(host: &str, own: HeaderMap) -> Self {
        let mut lines = Vec::new();
        line(&mut lines, "host", host.as_bytes());
        own.iter()
            .for_each(|(name, value)| line(&mut lines, name.as_str(), value.as_bytes()));
        Self { own, lines }
    }

    /// No name or value of a `HeaderMap` can hold a line break, and the framing is ours alone.
    pub fn around(
        &self,
        method: &Method,
        target: &str,
        headers: &HeaderMap,
        stamp: &str,
        body: &Bytes,
    ) -> Outgoing {
        let (copied, rest) = if body.len() <= LARGEST_COPIED {
            (&body[..], Bytes::new())
        } else {
            (&[][..], body.clone())
        };
        let mut start = Vec::with_capacity(320 + self.lines.len() + stamp.len() + copied.len());
        for part in [
            method.as_str().as_bytes(),
            b" ",
            target.as_bytes(),
            b" HTTP/1.1\r\n",
            &self.lines,
            stamp.as_bytes(),
        ] {
            start.extend_from_slice(part);
        }
        let mut cookies: Vec<&[u8]> = Vec::new();
        for (name, value) in headers {
            if is_ours(name) || self.own.keys().any(|own| is_spelling_of(name, own)) {
                continue;
            } else if name == header::COOKIE {
                cookies.push(value.as_bytes());
            } else {
                line(&mut start, name.as_str(), value.as_bytes());
            }
        }
        if !cookies.is_empty() {
            // HTTP/2 may split them, and HTTP/1.1 has them on one line.
            line(&mut start, "cookie", &cookies.join(&b"; "[..]));
        }
        if method == Method::POST || !body.is_empty() {
            line(
                &mut start,
                "content-length",
                itoa::Buffer::new().format(body.len()).as_bytes(),
            );
        }
        start.extend_from_slice(b"\r\n");
        start.extend_from_slice(copied);
        Outgoing { start, rest }
    }
}

impl Outgoing {
    /// What follows the first `sent` bytes, as far as it is in one piece.
    pub fn after(&self, sent: usize) -> &[u8] {
        sent.checked_sub(self.start.len())
            .map_or_else(|| &self.start[sent..], |sent| &self.rest[sent..])
    }
}

pub(super) fn is_hop_by_hop(name: &str) -> bool {
    matches!(
        name,
        "connection"
            | "te"
            | "trailer"
            | "transfer-encoding"
            | "upgrade"
            | "keep-alive"
            | "proxy-connection"
            | "http2-settings"
    )
}

/// Replies must stay readable here, so none may be compressed.
fn is_ours(name: &HeaderName) -> bool {
    let name = name.as_str();
    matches!(
        name,
        "host" | "content-length" | "origin" | "expect" | "accept-encoding"
    ) || is_hop_by_hop(name)
}

fn line(lines: &mut Vec<u8>, name: &str, value: &[u8]) {
    lines.extend_from_slice(name.as_bytes());
    lines.extend_from_slice(b": ");
    lines.extend_from_slice(value);
    lines.extend_from_slice(b"\r\n");
}
