//! The head of a reply, and what it says of its body and its connection (RFC 9112).

use std::mem::MaybeUninit;
use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::{Buf, Bytes};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use super::framing::Framing;
use super::request::is_hop_by_hop;

const MOST_FIELDS: usize = 100;

pub(super) struct Head {
    pub status: StatusCode,
    /// Without those that are about this hop or the framing.
    pub headers: HeaderMap,
    pub framing: Framing,
    pub is_reusable: bool,
    /// Of `Keep-Alive: timeout=N`.
    pub idle_timeout: Option<Duration>,
}

impl Head {
    /// Takes a head from the front of `bytes`, if they hold a whole one.
    pub fn parse(bytes: &mut Bytes) -> anyhow::Result<Option<Self>> {
        let mut fields = [MaybeUninit::uninit(); MOST_FIELDS];
        let mut parsed = httparse::Response::new(&mut []);
        let outcome = httparse::ParserConfig::default().parse_response_with_uninit_headers(
            &mut parsed,
            bytes,
            &mut fields,
        );
        let httparse::Status::Complete(length) = outcome.context("its reply is not HTTP/1.1")?
        else {
            return Ok(None);
        };
        let status = StatusCode::from_u16(parsed.code.unwrap_or_default())?;
        let mut headers = HeaderMap::with_capacity(parsed.headers.len());
        let mut declared = None;
        let mut is_chunked = false;
        let mut codings = 0;
        let mut idle_timeout = None;
        let mut is_reusable = parsed.version == Some(1);
        let mut closes = false;
        let mut one_hop = Vec::new();
        for &httparse::Header { name, value } in &*parsed.headers {
            let is = |expected: &str| name.eq_ignore_ascii_case(expected);
            let items = || value.split(|&byte| byte == b',').map(<[u8]>::trim_ascii);
            if is("content-length") {
                for item in items() {
                    let length = number(item).context("its Content-Length is no number")?;
                    ensure!(
                        declared.replace(length).is_none_or(|other| other == length),
                        "its reply has two lengths"
                    );
                }
            } else if is("transfer-encoding") {
                for item in items() {
                    let is_known =
                        item.eq_ignore_ascii_case(b"chunked") && parsed.version == Some(1);
                    ensure!(
                        is_known || item.eq_ignore_ascii_case(b"identity"),
                        "its Transfer-Encoding is not chunked"
                    );
                    (is_chunked, codings) = (is_chunked || is_known, codings + 1);
                }
            } else if is("connection") {
                for item in items() {
                    if item.eq_ignore_ascii_case(b"keep-alive") {
                        is_reusable = true;
                    } else if item.eq_ignore_ascii_case(b"close") {
                        closes = true;
                    } else {
                        one_hop.extend(HeaderName::from_bytes(item));
                    }
                }
            } else if is("keep-alive") {
                idle_timeout = items()
                    .find_map(|item| number(item.strip_prefix(b"timeout=")?))
                    .map(Duration::from_secs);
            } else if !is("server") {
                let name = HeaderName::from_bytes(name.as_bytes())?;
                if !is_hop_by_hop(name.as_str()) {
                    headers.try_append(
                        name,
                        HeaderValue::from_maybe_shared(bytes.slice_ref(value))?,
                    )?;
                }
            }
        }
        one_hop
            .into_iter()
            .for_each(|name| drop(headers.remove(name)));
        let framing = match (status.as_u16(), is_chunked, declared) {
            (100..200 | 204 | 304, ..) => Framing::Length(0),
            (_, true, _) => Framing::chunked(),
            (_, false, Some(length)) => Framing::Length(length),
            (_, false, None) => Framing::UntilClosed,
        };
        // More may follow than this framing says, and must not be taken for the next caller's reply.
        let is_doubtful = (framing.is_over() && (is_chunked || declared > Some(0)))
            || codings + usize::from(declared.is_some()) > 1;
        // A server that refuses may leave the body unread, and quote it to the next caller as a bad request.
        is_reusable &= !closes && !is_doubtful && status.is_success();
        bytes.advance(length);
        Ok(Some(Self {
            status,
            headers,
            framing,
            is_reusable,
            idle_timeout,
        }))
    }
}

fn number(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits)
        .ok()
        .filter(|_| digits.iter().all(u8::is_ascii_digit))?
        .parse()
        .ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(head: &str) -> anyhow::Result<Option<Head>> {
        Head::parse(&mut format!("HTTP/{}\r\n\r\n", head.replace('|', "\r\n")).into())
    }

    #[test]
    fn a_head_that_could_be_framed_in_two_ways_is_refused() {
        for fields in [
            "content-length: 1|content-length: 2",
            "content-length: 1, 2",
            "content-length: +1",
            "content-length: 99999999999999999999",
            "content-length : 1",
            "transfer-encoding: gzip, chunked",
            "a: b| folded",
        ] {
            assert!(parse(&format!("1.1 200 OK|{fields}")).is_err(), "{fields}");
        }
        assert!(parse("1.0 200 OK|transfer-encoding: chunked").is_err());
    }

    #[test]
    fn a_connection_is_reused_only_where_nothing_more_can_come() {
        for (head, is_reusable) in [
            ("1.1 200 OK|Content-Length: 2, 2", true),
            ("1.0 200 OK|content-length: 2|Connection: Keep-Alive", true),
            ("1.1 204", true),
            ("1.0 200 OK|content-length: 2", false),
            (
                "1.1 200 OK|content-length: 2|connection: close, keep-alive",
                false,
            ),
            ("1.1 204 No Content|content-length: 2", false),
            ("1.1 101 Switching Protocols", false),
            ("1.1 403 Forbidden|content-length: 0", false),
            (
                "1.1 200 OK|content-length: 1|transfer-encoding: chunked",
                false,
            ),
            (
                "1.1 200 OK|transfer-encoding: chunked|transfer-encoding: chunked",
                false,
            ),
        ] {
            assert_eq!(
                parse(head).unwrap().unwrap().is_reusable,
                is_reusable,
                "{head}"
            );
        }
    }

    #[test]
    fn headers_of_one_hop_are_left_out() {
        let head = parse(
            "1.1 200 OK|A: 1|B: 2|a: 3|Connection: b|Upgrade: c|Keep-Alive: max=9, timeout=2",
        )
        .unwrap()
        .unwrap();
        assert_eq!(
            format!("{:?}", (head.headers, head.idle_timeout)),
            r#"({"a": "1", "a": "3"}, Some(2s))"#
        );
    }
}
