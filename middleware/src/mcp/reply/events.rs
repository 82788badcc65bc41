//! Edits a stream of server-sent events, however it is framed and wherever it is split.
//!
//! Lines pass as soon as they are whole. Only an event with data is held, from its first `data`
//! line to the blank line that ends it.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::Frame;
use tokio_util::task::AbortOnDropHandle;

use super::{Editor, LARGEST_MESSAGE, PEEK, Rewrite, Strictness, Unreadable, editing_cost};
use crate::base::body::{Body, BoxError};
use crate::base::scheduler;
use crate::mcp::budget::{Reservation, SMALL};
use crate::mcp::refusal::Refusal;
use crate::mcp::sse::{self, Line, Piece, PieceKind, Position, RawEvent};

/// A response body that edits each event of the upstream's stream.
pub(super) struct Events<E> {
    /// `None` once the stream is over.
    body: Option<Body>,
    /// `None` while `task` has it.
    parser: Option<Parser<E>>,
    /// The processing of a chunk that has to wait for memory or for the scheduler. It runs as a
    /// task, because a body is not polled while its client does not read, and would then block the
    /// scheduler's queue.
    task: Option<AbortOnDropHandle<(Parser<E>, Output)>>,
}

/// The state of the edit between two chunks.
struct Parser<E> {
    rewrite: Rewrite<E>,
    reservation: Reservation,
    /// How many bytes may be held before more have to be reserved.
    room: usize,
    /// The complete lines of the current event, followed by the line that is still arriving.
    held: Vec<u8>,
    /// Where in `held` the line that is still arriving begins.
    line: usize,
    position: Position,
    /// Whether the current event is too large to hold, and is passing to the client unread.
    is_passing_unread: bool,
}

/// The bytes for the client, and whether the stream continues after them.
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
                let Some(body) = &mut this.body else {
                    return Poll::Ready(None);
                };
                let Some(parser) = &mut this.parser else {
                    return Poll::Ready(None);
                };
                let chunk = ready!(Pin::new(body).poll_frame(cx)).transpose()?;
                let chunk = chunk.map(|frame| frame.into_data().unwrap_or_default());
                if !parser.may_take_now(chunk.as_deref()) {
                    if let Some(parser) = this.parser.take() {
                        let task = tokio::spawn(parser.take_in_turn(chunk));
                        this.task = Some(AbortOnDropHandle::new(task));
                    }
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
            position: Position::default(),
            is_passing_unread: false,
        };
        Self {
            body: Some(body),
            parser: Some(parser),
            task: None,
        }
    }
}

impl<E: Editor> Parser<E> {
    /// Returns whether `chunk` needs no wait, either for memory or for the scheduler.
    fn may_take_now(&self, chunk: Option<&[u8]>) -> bool {
        if self.lacks_room(self.held.len() + chunk.map_or(0, <[u8]>::len)) {
            return false;
        }
        let cost = self.cost(chunk);
        let scheduler = self.reservation.scheduler();
        cost < scheduler::SHORT || scheduler.try_turn(self.reservation.holder, cost)
    }

    /// Returns whether more memory must be reserved before `size` bytes are held.
    fn lacks_room(&self, size: usize) -> bool {
        self.held.len() > PEEK && self.room < size.min(LARGEST_MESSAGE)
    }

    /// Returns the work that the scheduler counts for `chunk`. Until a line ends, it is only copied.
    fn cost(&self, chunk: Option<&[u8]>) -> usize {
        let ends_a_line = chunk.is_none_or(|bytes| memchr::memchr2(b'\r', b'\n', bytes).is_some());
        if !ends_a_line || self.is_passing_unread {
            return 0;
        }
        editing_cost(self.held.len() + chunk.map_or(0, <[u8]>::len))
    }

    /// Reserves memory for a large event, and then runs [`take`](Self::take) through the scheduler.
    async fn take_in_turn(mut self, chunk: Option<Bytes>) -> (Self, Output) {
        let size = self.held.len() + chunk.as_ref().map_or(0, Bytes::len);
        if self.lacks_room(size) {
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
        let cost = self.cost(chunk.as_deref());
        let scheduler = self.reservation.scheduler().clone();
        let caller = self.reservation.holder;
        let take = move || {
            let output = self.take(chunk.as_deref());
            (self, output)
        };
        scheduler.run_for(caller, cost, take).await
    }

    /// Processes the next chunk. `None` means that the stream has ended.
    fn take(&mut self, chunk: Option<&[u8]>) -> Output {
        let mut out = Vec::new();
        let fed = match chunk {
            Some(chunk) => self.feed(chunk, &mut out),
            None => self.finish(&mut out),
        };
        let goes_on = fed.is_ok();
        if let Err(unreadable) = fed {
            out.extend(self.last_event(&unreadable.into()).bytes());
        }
        // Only a complete event makes the output this large, so the reservation moves with it.
        let out = if out.len() > PEEK || self.held.len() <= PEEK {
            self.room = PEEK;
            self.reservation.attach(out)
        } else {
            out.into()
        };
        (out, goes_on && chunk.is_some())
    }

    /// Reads `chunk`, and appends to `out` whatever can go to the client now.
    fn feed(&mut self, mut chunk: &[u8], out: &mut Vec<u8>) -> Result<(), Unreadable> {
        while let Some(piece) = self.position.next_piece(&mut chunk) {
            if self.is_passing_unread {
                out.extend_from_slice(piece.bytes);
                self.is_passing_unread = piece.kind != PieceKind::BlankLine;
            } else if piece.kind != PieceKind::FeedAfterCr {
                self.hold(piece, out)?;
            } else if self.held.is_empty() {
                // The line that this LF belongs to has already been sent.
                out.extend_from_slice(piece.bytes);
            } else {
                self.held.extend_from_slice(piece.bytes);
                self.line = self.held.len();
            }
        }
        Ok(())
    }

    /// Adds `piece` to the held event. If the event outgrows what may be held, it passes unread or
    /// is refused.
    fn hold(&mut self, piece: Piece<'_>, out: &mut Vec<u8>) -> Result<(), Unreadable> {
        let was_within_peek = self.held.len() <= PEEK;
        self.held.extend_from_slice(piece.bytes);
        let needs_no_editing =
            was_within_peek && self.held.len() > PEEK && !self.rewrite.must_hold(&self.held);
        if needs_no_editing || self.held.len() > LARGEST_MESSAGE {
            self.rewrite
                .release(&self.held, "an event is over 16 MiB")?;
            self.is_passing_unread = piece.kind != PieceKind::BlankLine;
            move_to_end(std::mem::take(&mut self.held), out);
            self.line = 0;
        } else if piece.kind != PieceKind::Text {
            self.end_line(out)?;
        }
        Ok(())
    }

    /// Edits an event that the end of the stream cuts short, because some clients act on such an
    /// event.
    fn finish(&mut self, out: &mut Vec<u8>) -> Result<(), Unreadable> {
        self.end_line(out)?;
        self.end_event(out)
    }

    /// Handles the last held line, which is now complete. Lines before an event's first `data` line
    /// are sent at once.
    fn end_line(&mut self, out: &mut Vec<u8>) -> Result<(), Unreadable> {
        let line = Line::first_of(&self.held[self.line..]);
        let is_blank = line.text.is_empty();
        let is_data = line.data().is_some();
        if self.rewrite.is_strict() && !line.has_plain_name() {
            // The line may be unfiltered JSON under the wrong media type. It becomes an empty
            // comment. If it were removed, a CR before it and an LF after it would join, which
            // could merge two events.
            let text = self.line..self.held.len() - line.ending.len();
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

    /// Edits the held event, which is now complete, and appends it to `out`.
    fn end_event(&mut self, out: &mut Vec<u8>) -> Result<(), Unreadable> {
        let event = std::mem::take(&mut self.held);
        match self.edit_data(RawEvent(&event)) {
            Ok(None) => move_to_end(event, out),
            Ok(Some(edited)) => RawEvent(&event).write_with_data(&edited, out),
            // The event keeps its id. Otherwise the client would resume before it, and get it again
            // and again.
            Err(unreadable) if matches!(self.rewrite.strictness, Strictness::Strict) => {
                let error = Refusal::from(unreadable).to_json(None);
                RawEvent(&event).write_with_data(&error, out);
            }
            Err(unreadable) => return Err(unreadable),
        }
        Ok(())
    }

    /// Returns the new data for `event`, or `None` if the event passes unchanged.
    fn edit_data(&self, event: RawEvent<'_>) -> Result<Option<String>, Unreadable> {
        let data = event.data();
        let looks_like_json = matches!(data.trim_ascii_start().first(), Some(b'{' | b'['));
        // Some servers keep a stream alive with events of plain text.
        if !looks_like_json && !self.rewrite.editor.markers().are_in(&data) {
            return Ok(None);
        }
        self.rewrite.edit(&data)
    }

    /// Returns the event that reports `refusal` and ends the stream. It is too late to send an HTTP
    /// status.
    fn last_event(&self, refusal: &Refusal) -> String {
        let request = match &self.rewrite.strictness {
            Strictness::Required(request) => Some(request),
            _ => None,
        };
        sse::message(&refusal.to_json(request))
    }
}

/// Appends `event` to `out`. The longer one's buffer is kept, so that a large event is never in
/// memory twice.
fn move_to_end(mut event: Vec<u8>, out: &mut Vec<u8>) {
    if event.len() > out.len() {
        event.splice(..0, out.iter().copied());
        *out = event;
    } else {
        out.extend_from_slice(&event);
    }
}
