//! Editing a stream of server-sent events, however it is framed and wherever it is split.
//!
//! Lines pass as soon as they are whole. Only an event with data is held, from its first `data` line to
//! the blank line that ends it.

use std::iter::from_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::Frame;

use super::{Editor, LARGEST_MESSAGE, PEEK, Rewrite, Strictness, Unreadable};
use crate::base::body::{Body, BoxError};
use crate::mcp::refusal::Refusal;

const BOM: &[u8] = "\u{feff}".as_bytes();

pub(super) struct Events<E> {
    /// `None` once the stream is over.
    body: Option<Body>,
    rewrite: Rewrite<E>,
    /// The lines of the event in hand, then the line that is not whole yet, which begins at `line`.
    held: Vec<u8>,
    line: usize,
    /// Whether the last line ended in a CR, which an LF may still complete.
    after_cr: bool,
    /// While a large event passes unread: whether its current line has any text.
    unread: Option<bool>,
}

impl<E: Editor> http_body::Body for Events<E> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let mut out = Vec::new();
        while out.is_empty() {
            let Some(body) = &mut self.body else { return Poll::Ready(None) };
            let fed = match ready!(Pin::new(body).poll_frame(cx)) {
                Some(Ok(frame)) => frame.data_ref().map_or(Ok(()), |chunk| self.feed(chunk, &mut out)),
                Some(other) => return Poll::Ready(Some(other)),
                None => {
                    self.body = None;
                    self.finish(&mut out)
                }
            };
            if let Err(unreadable) = fed {
                self.fail(unreadable, &mut out);
            }
        }
        Poll::Ready(Some(Ok(Frame::data(out.into()))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_none()
    }
}

impl<E: Editor> Events<E> {
    pub fn new(body: Body, rewrite: Rewrite<E>) -> Self {
        Self { body: Some(body), rewrite, held: Vec::new(), line: 0, after_cr: false, unread: None }
    }

    fn feed(&mut self, mut chunk: &[u8], out: &mut Vec<u8>) -> Result<(), Unreadable> {
        while let Some(&first) = chunk.first() {
            // A line ends at its CR, since waiting to see whether an LF follows could take for ever.
            if std::mem::take(&mut self.after_cr) && first == b'\n' {
                if self.held.is_empty() {
                    out.push(first);
                } else {
                    self.held.push(first);
                    self.line += 1;
                }
                chunk = &chunk[1..];
                continue;
            }
            let end = memchr::memchr2(b'\r', b'\n', chunk);
            let (part, rest) = chunk.split_at(end.map_or(chunk.len(), |end| end + 1));
            match self.unread {
                Some(has_text) => {
                    out.extend_from_slice(part);
                    let has_text = has_text || end != Some(0);
                    self.unread = if end.is_some() { has_text.then_some(false) } else { Some(true) };
                }
                None => self.hold(part, end.is_some(), out)?,
            }
            self.after_cr = part.ends_with(b"\r");
            chunk = rest;
        }
        Ok(())
    }

    fn hold(&mut self, part: &[u8], ends_line: bool, out: &mut Vec<u8>) -> Result<(), Unreadable> {
        let before = self.held.len();
        self.held.extend_from_slice(part);
        let is_too_large = self.held.len() > LARGEST_MESSAGE;
        if is_too_large || (before <= PEEK && self.held.len() > PEEK && !self.rewrite.must_hold(&self.held)) {
            self.rewrite.release(&self.held, "an event is over 16 MiB")?;
            let has_text = !Line::new(&self.held[self.line..]).text.is_empty();
            self.unread = if ends_line { has_text.then_some(false) } else { Some(true) };
            out.extend(std::mem::take(&mut self.held));
            self.line = 0;
        } else if ends_line {
            self.end_line(out)?;
        }
        Ok(())
    }

    /// An event that the stream's end cuts short is filtered too, since some clients act on one.
    fn finish(&mut self, out: &mut Vec<u8>) -> Result<(), Unreadable> {
        self.end_line(out)?;
        self.end_event(out)
    }

    fn end_line(&mut self, out: &mut Vec<u8>) -> Result<(), Unreadable> {
        let line = Line::new(&self.held[self.line..]);
        let (is_blank, is_data) = (line.text.is_empty(), line.data().is_some());
        if self.rewrite.is_strict() && !line.has_a_plain_name() {
            // Such as JSON under the wrong media type. It becomes an empty comment: with the line gone, the
            // line ends around it could fuse into one CRLF, and two events into one.
            let text = self.line..self.held.len() - line.end.len();
            self.held.splice(text, *b":");
        }
        if is_blank {
            self.end_event(out)?;
        } else if self.line == 0 && !is_data {
            out.append(&mut self.held);
        }
        self.line = self.held.len();
        Ok(())
    }

    fn end_event(&mut self, out: &mut Vec<u8>) -> Result<(), Unreadable> {
        let event = std::mem::take(&mut self.held);
        let data = lines(&event).filter_map(|line| line.data()).collect::<Vec<_>>().join(&b'\n');
        // Some servers keep a stream alive with events of plain text.
        let is_text = !matches!(data.trim_ascii_start().first(), Some(b'{' | b'['))
            && !self.rewrite.editor.markers().are_in(&data);
        match if is_text { Ok(None) } else { self.rewrite.edit(&data) } {
            Ok(None) => out.extend_from_slice(&event),
            Ok(Some(edited)) => with_data(&event, &edited, out),
            // The event keeps its id, or a client would have it replayed again and again.
            Err(unreadable) if matches!(self.rewrite.strictness, Strictness::Strict) => {
                with_data(&event, &Refusal::from(unreadable).to_json(None), out);
            }
            Err(unreadable) => return Err(unreadable),
        }
        Ok(())
    }

    /// The status has gone out already, so the refusal is the stream's last event.
    fn fail(&mut self, unreadable: Unreadable, out: &mut Vec<u8>) {
        self.body = None;
        let request =
            if let Strictness::Required(request) = &self.rewrite.strictness { Some(request) } else { None };
        let error = Refusal::from(unreadable).to_json(request);
        out.extend(format!("event: message\ndata: {error}\n\n").bytes());
    }
}

/// Copies `event` with `data` in place of its own, where its last `data` line was and framed alike. With
/// no data, a client takes only its id.
fn with_data(event: &[u8], data: &str, out: &mut Vec<u8>) {
    let mut left = lines(event).filter(|line| line.data().is_some()).count();
    for line in lines(event) {
        out.extend(line.mark);
        if line.data().is_none() {
            out.extend([line.text, line.end].concat());
            continue;
        }
        left -= 1;
        if left == 0 && !data.is_empty() {
            let prefixed = data.split('\n').map(|part| {
                let spaced = line.text.starts_with(b"data: ") || part.starts_with(' ');
                [if spaced { "data: " } else { "data:" }, part].concat().into_bytes()
            });
            out.extend(prefixed.collect::<Vec<_>>().join(if line.end.is_empty() { b"\n" } else { line.end }));
            out.extend(line.end);
        }
    }
}

fn lines(mut event: &[u8]) -> impl Iterator<Item = Line<'_>> {
    from_fn(move || {
        let line = Some(Line::new(event)).filter(|_| !event.is_empty())?;
        event = &event[line.mark.len() + line.text.len() + line.end.len()..];
        Some(line)
    })
}

struct Line<'a> {
    /// A byte-order mark. Only a stream's first line may have one, but clients differ.
    mark: &'a [u8],
    text: &'a [u8],
    end: &'a [u8],
}

impl<'a> Line<'a> {
    /// The first line of `bytes`.
    fn new(bytes: &'a [u8]) -> Self {
        let (mark, bytes) = bytes.split_at(if bytes.starts_with(BOM) { BOM.len() } else { 0 });
        let (text, rest) = bytes.split_at(memchr::memchr2(b'\r', b'\n', bytes).unwrap_or(bytes.len()));
        Self { mark, text, end: &rest[..if rest.starts_with(b"\r\n") { 2 } else { rest.len().min(1) }] }
    }

    fn data(&self) -> Option<&'a [u8]> {
        match self.text.strip_prefix(b"data")? {
            [b':', b' ', value @ ..] | [b':', value @ ..] | value @ [] => Some(value),
            _ => None,
        }
    }

    /// A comment's name is empty.
    fn has_a_plain_name(&self) -> bool {
        let mut name = self.text.iter().take_while(|&&byte| byte != b':');
        name.all(|&byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_'))
    }
}
