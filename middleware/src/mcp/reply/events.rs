//! Editing a stream of server-sent events, however it is framed and wherever it is split.
//!
//! Lines pass as soon as they are whole. Only an event with data is held, from its first `data` line to
//! the blank line that ends it.

use std::borrow::Cow;
use std::iter::from_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::Frame;
use tokio_util::task::AbortOnDropHandle;

use super::{Editor, LARGEST_MESSAGE, PEEK, Rewrite, Strictness, Unreadable};
use crate::base::body::{Body, BoxError};
use crate::base::work::{self, Offloadable};
use crate::mcp::budget::{Reservation, SMALL};
use crate::mcp::refusal::Refusal;

const BOM: &[u8] = "\u{feff}".as_bytes();

pub(super) struct Events<E> {
    /// `None` once the stream is over.
    body: Option<Body>,
    /// `None` while `task` has it.
    parser: Option<Parser<E>>,
    /// Work that has to wait for memory or for its turn. It is a task, because a body whose client does not read
    /// is not polled, and would hold up the queue.
    task: Option<AbortOnDropHandle<(Parser<E>, Output)>>,
}

struct Parser<E> {
    rewrite: Rewrite<E>,
    reservation: Reservation,
    /// How much of that has been granted.
    room: usize,
    /// The lines of the event in hand, then the line that is not whole yet, which begins at `line`.
    held: Vec<u8>,
    line: usize,
    /// Whether the last line ended in a CR, which an LF may still complete.
    after_cr: bool,
    /// While a large event passes unread: whether its current line has any text.
    unread: Option<bool>,
}

/// What goes to the client, and whether the stream may go on.
type Output = (Bytes, bool);

impl<E: Editor> http_body::Body for Events<E> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let this = &mut *self;
        loop {
            let (out, goes_on) = if let Some(task) = &mut this.task {
                let returned = ready!(Pin::new(task).poll(cx));
                this.task = None;
                let (parser, output) = returned?;
                this.parser = Some(parser);
                output
            } else {
                let (Some(body), Some(parser)) = (&mut this.body, &mut this.parser) else {
                    return Poll::Ready(None);
                };
                let chunk = ready!(Pin::new(body).poll_frame(cx)).transpose()?;
                let chunk = chunk.map(|frame| frame.into_data().unwrap_or_default());
                if parser.held.len() + chunk.as_ref().map_or(0, Bytes::len) >= work::SHORT {
                    let work = |parser: Parser<E>| {
                        tokio::spawn(Offloadable::new(parser.take_in_turn(chunk)))
                    };
                    this.task = this.parser.take().map(work).map(AbortOnDropHandle::new);
                    continue;
                }
                parser.take(chunk.as_deref())
            };
            if !goes_on {
                this.body = None;
            }
            if !out.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(out))));
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_none()
    }
}

impl<E: Editor> Events<E> {
    pub fn new(body: Body, rewrite: Rewrite<E>, reservation: Reservation) -> Self {
        let parser = Parser {
            rewrite,
            reservation,
            room: PEEK,
            held: Vec::new(),
            line: 0,
            after_cr: false,
            unread: None,
        };
        Self {
            body: Some(body),
            parser: Some(parser),
            task: None,
        }
    }
}

impl<E: Editor> Parser<E> {
    async fn take_in_turn(mut self, chunk: Option<Bytes>) -> (Self, Output) {
        let bytes = chunk.as_deref().unwrap_or_default();
        let size = self.held.len() + bytes.len();
        if self.held.len() > PEEK && self.room < size.min(LARGEST_MESSAGE) {
            self.room = if size <= SMALL {
                SMALL
            } else {
                LARGEST_MESSAGE
            };
            if self.reservation.wait_for(self.room).await.is_err() {
                let last = self.last_event(&Refusal::UpstreamTimeout);
                return (self, (last.into(), false));
            }
            self.held.reserve_exact(self.room - self.held.len());
        }
        if self.unread.is_none()
            && (chunk.is_none() || memchr::memchr2(b'\r', b'\n', bytes).is_some())
        {
            work::turn(self.reservation.holder, size).await;
        }
        let output = self.take(chunk.as_deref());
        (self, output)
    }

    /// Takes the next chunk, or with `None` the end of the stream.
    fn take(&mut self, chunk: Option<&[u8]>) -> Output {
        let mut out = Vec::new();
        let fed = match chunk {
            Some(chunk) => self.feed(chunk, &mut out),
            None => self.finish(&mut out),
        };
        let goes_on = fed
            .map_err(|unreadable| out.extend(self.last_event(&unreadable.into()).bytes()))
            .is_ok();
        // Only a whole event is this large, and it takes its share along.
        let out = if out.len() > PEEK || self.held.len() <= PEEK {
            self.room = PEEK;
            self.reservation.attach(out)
        } else {
            out.into()
        };
        (out, goes_on && chunk.is_some())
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
                    self.unread = if end.is_some() {
                        has_text.then_some(false)
                    } else {
                        Some(true)
                    };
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
        if is_too_large
            || (before <= PEEK && self.held.len() > PEEK && !self.rewrite.must_hold(&self.held))
        {
            self.rewrite
                .release(&self.held, "an event is over 16 MiB")?;
            let has_text = !Line::new(&self.held[self.line..]).text.is_empty();
            self.unread = if ends_line {
                has_text.then_some(false)
            } else {
                Some(true)
            };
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
        let is_blank = line.text.is_empty();
        let is_data = line.data().is_some();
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
        let data = match lines(&event)
            .filter_map(|line| line.data())
            .collect::<Vec<_>>()[..]
        {
            [one] => Cow::Borrowed(one),
            ref several => several.join(&b'\n').into(),
        };
        // Some servers keep a stream alive with events of plain text.
        let is_text = !matches!(data.trim_ascii_start().first(), Some(b'{' | b'['))
            && !self.rewrite.editor.markers().are_in(&data);
        match if is_text {
            Ok(None)
        } else {
            self.rewrite.edit(&data)
        } {
            Ok(None) if event.len() > PEEK => {
                let mut event = event;
                event.splice(..0, std::mem::take(out));
                *out = event;
            }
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
    fn last_event(&self, refusal: &Refusal) -> String {
        let request = if let Strictness::Required(request) = &self.rewrite.strictness {
            Some(request)
        } else {
            None
        };
        format!("event: message\ndata: {}\n\n", refusal.to_json(request))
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
            out.reserve(data.len() + 64);
            for (index, part) in data.split('\n').enumerate() {
                if index > 0 {
                    out.extend(if line.end.is_empty() { b"\n" } else { line.end });
                }
                let spaced = line.text.starts_with(b"data: ") || part.starts_with(' ');
                out.extend(if spaced { &b"data: "[..] } else { b"data:" });
                out.extend(part.as_bytes());
            }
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
        let (text, rest) =
            bytes.split_at(memchr::memchr2(b'\r', b'\n', bytes).unwrap_or(bytes.len()));
        Self {
            mark,
            text,
            end: &rest[..if rest.starts_with(b"\r\n") {
                2
            } else {
                rest.len().min(1)
            }],
        }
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
