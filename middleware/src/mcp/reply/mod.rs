//! Edits the messages in a reply, whether the reply is JSON or an event stream.

mod answer;
mod events;

use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::header::{CACHE_CONTROL, CONTENT_ENCODING, CONTENT_LENGTH, ETAG};
use http::{HeaderMap, HeaderValue, Response};
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use regex_automata::MatchKind;
use regex_automata::util::prefilter::Prefilter as Searcher;

pub(crate) use self::answer::{Answer, AnswerScanner};
use self::events::Events;
use super::budget::{Reservation, SMALL};
use super::json;
pub(crate) use super::json::{Edits, Outline};
use super::message::Message;
use super::refusal::Refusal;
use crate::base::body::{Body, is_event_stream};
use crate::base::scheduler;

/// The size limit for a JSON reply or one event, which has to be in memory whole to be edited.
pub(crate) const LARGEST_MESSAGE: usize = 16 << 20;
/// How much of a message's start is searched by the [`Prefilter`], unless the reply is strict.
pub(crate) const PEEK: usize = 64 << 10;
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// Edits each JSON-RPC message of one reply.
pub(crate) trait Editor: Send + Unpin + 'static {
    /// Returns the prefilter that finds the messages which may need editing.
    fn markers(&self) -> &'static Prefilter;

    /// Records the changes to `message`. Returns false if the message must be dropped.
    fn edit(&self, message: &Outline<'_>, edits: &mut Edits<'_>) -> Result<bool, Unreadable>;
}

/// A list of strings, at least one of which occurs in every message that needs editing. Most
/// messages have none of them, and so are not parsed.
pub(crate) struct Prefilter(Searcher);

/// What happens to a message that cannot be edited.
#[derive(Clone, Debug)]
pub(crate) enum Strictness {
    /// The reply answers this request, so it is parsed even without a marker. It is withheld if it
    /// cannot be edited.
    Required(Message),
    /// A message with a marker is withheld if it cannot be edited, and so is any message that is
    /// too large to search.
    Strict,
    /// A message passes if it is not JSON, or is too large and has no marker in its start. One that
    /// is too large and has a marker there is withheld.
    Lenient,
    /// Any message that cannot be edited passes unchanged.
    BestEffort,
}

/// The reason why a message that may need editing cannot be edited.
#[derive(Debug)]
pub(crate) struct Unreadable(pub &'static str);

/// Applies an [`Editor`] to one reply.
pub(crate) struct Rewrite<E> {
    editor: E,
    strictness: Strictness,
}

impl<E: Editor> Rewrite<E> {
    pub fn new(editor: E, strictness: Strictness) -> Self {
        Self { editor, strictness }
    }

    /// Returns whether `response` certainly needs no editing, so that [`apply`](Self::apply) can be
    /// skipped. Only a short body that has arrived whole is searched.
    pub fn spares(&self, response: &Response<Body>) -> bool {
        let Some(bytes) = response.body().whole() else {
            return false;
        };
        !self.is_strict()
            && editing_cost(bytes.len()) < scheduler::SHORT
            && !self.editor.markers().are_in(bytes)
    }

    /// Edits `response`. A message that is held in memory counts against `reservation` until it has
    /// been sent to the client.
    ///
    /// # Errors
    ///
    /// Fails if the reply breaks off, if there is no memory for it in time, or if it has to be
    /// withheld.
    pub async fn apply(
        mut self,
        response: Response<Body>,
        reservation: Reservation,
    ) -> Result<Response<Body>, Refusal> {
        let (mut head, mut body) = response.into_parts();
        // Clients tell protocol revisions apart by error pages, which need not be JSON.
        if !head.status.is_success() && self.is_strict() {
            self.strictness = Strictness::Strict;
        }
        let codings = head.headers.get_all(CONTENT_ENCODING);
        if codings.iter().any(|coding| coding != "identity") {
            self.give_up("it is compressed")?;
        } else if is_event_stream(&head.headers) {
            head.headers.remove(CONTENT_LENGTH);
            head.headers.remove(ETAG);
            body = Body::new(Events::new(body, self, reservation));
        } else {
            body = self.edit_json(&mut head.headers, body, reservation).await?;
        }
        Ok(Response::from_parts(head, body))
    }

    /// Reads and edits a body that is not an event stream, and updates `headers` if it changed.
    async fn edit_json(
        self,
        headers: &mut HeaderMap,
        mut body: Body,
        mut reservation: Reservation,
    ) -> Result<Body, Refusal> {
        let mut held = Vec::new();
        let mut is_whole = read(&mut body, &mut held, PEEK, &reservation).await?;
        if !is_whole && self.must_hold(&held) {
            let may_pass_unedited = matches!(self.strictness, Strictness::BestEffort);
            is_whole = match Box::pin(read_large(&mut body, &mut held, &mut reservation)).await {
                Err(Refusal::OverShare(_)) if may_pass_unedited => false,
                // The call has run, so the refusal must not tell the client to repeat it.
                Err(Refusal::OverShare(_)) => return Err(Refusal::UpstreamTimeout),
                outcome => outcome?,
            };
        }
        if !is_whole {
            self.release(&held, "it is over 16 MiB, or took over 60 s to arrive")?;
            return Ok(resume(reservation.attach(held), body));
        }
        let cost = editing_cost(held.len());
        let edit = move || (self.edit(&held), held);
        let scheduler = reservation.scheduler();
        let (edited, mut held) = scheduler.run_for(reservation.holder, cost, edit).await;
        if let Some(edited) = edited? {
            headers.remove(CONTENT_LENGTH);
            headers.remove(ETAG);
            headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
            held = edited.into_bytes();
        }
        Ok(reservation.attach(held).into())
    }

    /// Returns the message as the caller may see it, or `None` if it passes unchanged.
    fn edit(&self, message: &[u8]) -> Result<Option<String>, Unreadable> {
        let is_owed =
            matches!(self.strictness, Strictness::Required(_)) && !message.trim_ascii().is_empty();
        if !is_owed && !self.editor.markers().are_in(message) {
            return Ok(None);
        }
        match self.try_edit(message) {
            Ok(edited) => Ok(edited),
            Err(Unreadable(cause)) => {
                self.give_up(cause)?;
                Ok(None)
            }
        }
    }

    /// Parses and edits one message or a batch. An empty result means that the message is dropped.
    fn try_edit(&self, message: &[u8]) -> Result<Option<String>, Unreadable> {
        let text = str::from_utf8(message).map_err(|_| Unreadable("it is not UTF-8"))?;
        let value = text.trim_start_matches('\u{feff}').trim_ascii();
        let whole = outline(value)?;
        let mut edits = Edits::new(text);
        if value.starts_with('[') {
            let mut outcome = Ok(());
            edits.retain(value, |message, edits| {
                let edited = outline(message).and_then(|message| self.editor.edit(&message, edits));
                edited.unwrap_or_else(|unreadable| {
                    outcome = Err(unreadable);
                    true
                })
            });
            outcome?;
        } else if !self.editor.edit(&whole, &mut edits)? {
            return Ok(Some(String::new()));
        }
        Ok(edits.apply())
    }

    fn is_strict(&self) -> bool {
        matches!(
            self.strictness,
            Strictness::Required(_) | Strictness::Strict
        )
    }

    /// Returns whether a message that begins with `start` has to be read to its end and edited.
    fn must_hold(&self, start: &[u8]) -> bool {
        self.is_strict()
            || self
                .editor
                .markers()
                .are_in(&start[..start.len().min(PEEK)])
    }

    /// Checks that a message may pass unedited, when only its `start` could be read.
    fn release(&self, start: &[u8], cause: &'static str) -> Result<(), Unreadable> {
        let may_pass = matches!(self.strictness, Strictness::BestEffort) || !self.must_hold(start);
        if may_pass {
            Ok(())
        } else {
            Err(Unreadable(cause))
        }
    }

    /// Checks that a reply may pass unedited, when it cannot be parsed.
    fn give_up(&self, cause: &'static str) -> Result<(), Unreadable> {
        if self.is_strict() {
            Err(Unreadable(cause))
        } else {
            Ok(())
        }
    }
}

impl Prefilter {
    /// Creates a prefilter that looks for all of `markers` in one pass. There must be at least one,
    /// and none may be empty.
    pub fn new(markers: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        let markers: Vec<_> = markers.into_iter().collect();
        let searcher = Searcher::new(MatchKind::LeftmostFirst, &markers);
        Self(searcher.expect("an editor has markers"))
    }

    fn are_in(&self, text: &[u8]) -> bool {
        self.0.find(text, (0..text.len()).into()).is_some()
    }
}

impl From<Unreadable> for Refusal {
    fn from(Unreadable(cause): Unreadable) -> Self {
        tracing::warn!(
            cause,
            "withheld a reply that may hold a list and cannot be filtered"
        );
        Self::UpstreamInvalid
    }
}

impl From<json::CaseMismatch> for Unreadable {
    fn from(_: json::CaseMismatch) -> Self {
        Self("a key is in the wrong case")
    }
}

fn outline(json: &str) -> Result<Outline<'_>, Unreadable> {
    json::outline(json, json::DEEPEST_REPLY, 0)
        .map_err(|_| Unreadable("it is not JSON, or repeats a key"))
}

/// Returns the work that the scheduler counts for editing `size` bytes of a reply. That is less than
/// for a request, whose sender can choose the shape that is slowest to parse.
fn editing_cost(size: usize) -> usize {
    size / 8
}

/// Reads `body` into `held` until that has more than `most` bytes, for up to a minute. Returns
/// whether the whole body was read.
async fn read(
    body: &mut Body,
    held: &mut Vec<u8>,
    most: usize,
    reservation: &Reservation,
) -> Result<bool, Refusal> {
    let read = async {
        while held.len() <= most
            && !body.is_end_stream()
            && let Some(frame) = body.frame().await
        {
            if let Some(data) = frame.map_err(|_| Refusal::UpstreamUnavailable)?.data_ref() {
                held.extend_from_slice(data);
                if held.len() > PEEK {
                    Box::pin(reservation.scheduler().turn(reservation.holder, data.len())).await;
                }
            }
        }
        Ok(held.len() <= most)
    };
    tokio::time::timeout(LONGEST_WAIT, read)
        .await
        .unwrap_or(Ok(false))
}

/// Reserves memory for a message of up to [`LARGEST_MESSAGE`], and then continues to [`read`] it.
async fn read_large(
    body: &mut Body,
    held: &mut Vec<u8>,
    reservation: &mut Reservation,
) -> Result<bool, Refusal> {
    let declared = body
        .size_hint()
        .exact()
        .map(|rest| held.len().saturating_add(rest as usize));
    for most in [SMALL, LARGEST_MESSAGE] {
        let room = declared.unwrap_or(most);
        if (held.len()..=most).contains(&room) {
            reservation.wait_for(room).await?;
            // Unwritten pages use no memory, whereas growing by doubling would leave copies behind.
            held.reserve_exact(room - held.len());
            if read(body, held, most, reservation).await? {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// Returns a body that consists of `held`, which was already read, followed by `rest`.
fn resume(held: Bytes, rest: Body) -> Body {
    let held = stream::iter([Ok(Frame::data(held))]);
    Body::new(StreamBody::new(held.chain(BodyStream::new(rest))))
}
