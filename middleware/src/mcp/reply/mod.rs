//! Editing the messages of a reply, whether it is JSON or a stream of events.

mod answer;
mod events;

use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::header::{CACHE_CONTROL, CONTENT_ENCODING, CONTENT_LENGTH, ETAG};
use http::{HeaderValue, Response};
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use memchr::memmem::Finder;

pub(crate) use self::answer::{Answer, AnswerScanner};
use self::events::Events;
use super::budget::{Reservation, SMALL};
use super::json;
pub(crate) use super::json::Edits;
use super::message::Message;
use super::refusal::Refusal;
use crate::base::body::{Body, is_event_stream};
use crate::base::scheduler;

/// Of a JSON reply or one event, which has to be held whole to be edited.
pub(crate) const LARGEST_MESSAGE: usize = 16 << 20;
/// How much of a message is searched for [`Prefilter`], where one without them may pass unread.
pub(crate) const PEEK: usize = 64 << 10;
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// What is done to each JSON-RPC message of one reply.
pub(crate) trait Editor: Send + Unpin + 'static {
    fn markers(&self) -> &'static Prefilter;

    /// Notes the changes to `message`, which is valid JSON, and tells whether it is passed on at all.
    fn edit(&self, message: &str, edits: &mut Edits<'_>) -> Result<bool, Unreadable>;
}

/// Texts of which a message has at least one if it needs editing. They spare most messages a parse.
pub(crate) struct Prefilter(Vec<Finder<'static>>);

/// How much doubt a reply is given.
#[derive(Clone, Debug)]
pub(crate) enum Strictness {
    /// It is the answer to this request, which is edited or withheld.
    Required(Message),
    /// What might need editing is edited or withheld.
    Strict,
    /// The same, but what is not JSON passes, and so does a large message that begins without a sign.
    Lenient,
    /// Whatever cannot be edited passes.
    BestEffort,
}

/// A message may need editing and cannot be edited. Holds why.
#[derive(Debug)]
pub(crate) struct Unreadable(pub &'static str);

/// An editor at work on one reply.
pub(crate) struct Rewrite<E> {
    editor: E,
    strictness: Strictness,
}

impl<E: Editor> Rewrite<E> {
    pub fn new(editor: E, strictness: Strictness) -> Self {
        Self { editor, strictness }
    }

    /// Whether `response` is whole and short, and [`apply`](Self::apply) would find nothing to do.
    pub fn spares(&self, response: &Response<Body>) -> bool {
        let whole = response
            .body()
            .whole()
            .filter(|bytes| bytes.len() < scheduler::SHORT);
        !self.is_strict() && whole.is_some_and(|bytes| !self.editor.markers().are_in(bytes))
    }

    /// What has to be held whole counts against `reservation` until the client has it.
    pub async fn apply(
        mut self,
        response: Response<Body>,
        mut reservation: Reservation,
    ) -> Result<Response<Body>, Refusal> {
        let (mut head, mut body) = response.into_parts();
        // Clients tell protocol eras apart by error pages, which need not be JSON.
        if !head.status.is_success() && self.is_strict() {
            self.strictness = Strictness::Strict;
        }
        if head
            .headers
            .get_all(CONTENT_ENCODING)
            .iter()
            .any(|coding| coding != "identity")
        {
            self.give_up("it is compressed")?;
        } else if is_event_stream(&head.headers) {
            head.headers.remove(CONTENT_LENGTH);
            head.headers.remove(ETAG);
            body = Body::new(Events::new(body, self, reservation));
        } else {
            let mut held = Vec::new();
            let mut is_whole = read(&mut body, &mut held, PEEK, &reservation).await?;
            if !is_whole && self.must_hold(&held) {
                is_whole = match Box::pin(read_large(&mut body, &mut held, &mut reservation)).await
                {
                    Err(Refusal::OverShare(_))
                        if matches!(self.strictness, Strictness::BestEffort) =>
                    {
                        false
                    }
                    // The call has run, so this must not invite a retry.
                    Err(Refusal::OverShare(_)) => return Err(Refusal::UpstreamTimeout),
                    outcome => outcome?,
                };
            }
            if !is_whole {
                self.release(&held, "it is over 16 MiB, or took over 60 s to arrive")?;
                return Ok(Response::from_parts(
                    head,
                    resume(reservation.attach(held), body),
                ));
            }
            let size = held.len();
            let edit = move || (self.edit(&held), held);
            let scheduler = reservation.scheduler();
            let (edited, mut held) = scheduler.run_for(reservation.holder, size, edit).await;
            if let Some(edited) = edited? {
                head.headers.remove(CONTENT_LENGTH);
                head.headers.remove(ETAG);
                head.headers
                    .insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
                held = edited.into_bytes();
            }
            body = reservation.attach(held).into();
        }
        Ok(Response::from_parts(head, body))
    }

    /// The message as the caller may see it, or `None` if that is as it stands.
    fn edit(&self, message: &[u8]) -> Result<Option<String>, Unreadable> {
        let is_owed =
            matches!(self.strictness, Strictness::Required(_)) && !message.trim_ascii().is_empty();
        if !is_owed && !self.editor.markers().are_in(message) {
            return Ok(None);
        }
        self.try_edit(message)
            .or_else(|Unreadable(cause)| self.give_up(cause).map(|()| None))
    }

    fn try_edit(&self, message: &[u8]) -> Result<Option<String>, Unreadable> {
        let text = str::from_utf8(message).map_err(|_| Unreadable("it is not UTF-8"))?;
        let value = text.trim_start_matches('\u{feff}').trim_ascii();
        json::validate(value, json::DEEPEST_REPLY, 0)
            .map_err(|_| Unreadable("it is not JSON, or repeats a key"))?;
        let mut edits = Edits::new(text);
        if value.starts_with('[') {
            let mut outcome = Ok(());
            edits.retain(value, |message, edits| {
                self.editor
                    .edit(message, edits)
                    .unwrap_or_else(|unreadable| {
                        outcome = Err(unreadable);
                        true
                    })
            });
            outcome?;
        } else if !self.editor.edit(value, &mut edits)? {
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

    /// Whether the rest of a message that begins with `start` has to be waited for.
    fn must_hold(&self, start: &[u8]) -> bool {
        self.is_strict()
            || self
                .editor
                .markers()
                .are_in(&start[..start.len().min(PEEK)])
    }

    /// For a message of which only `start` can be held: `Ok` if it may pass as it is.
    fn release(&self, start: &[u8], cause: &'static str) -> Result<(), Unreadable> {
        let may_pass = matches!(self.strictness, Strictness::BestEffort) || !self.must_hold(start);
        if may_pass {
            Ok(())
        } else {
            Err(Unreadable(cause))
        }
    }

    /// For what cannot be read: `Ok` if it may pass as it is.
    fn give_up(&self, cause: &'static str) -> Result<(), Unreadable> {
        if self.is_strict() {
            Err(Unreadable(cause))
        } else {
            Ok(())
        }
    }
}

impl Prefilter {
    pub fn new(markers: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self(
            markers
                .into_iter()
                .map(|marker| Finder::new(marker.as_ref()).into_owned())
                .collect(),
        )
    }

    fn are_in(&self, text: &[u8]) -> bool {
        self.0.iter().any(|sign| sign.find(text).is_some())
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

/// Reads `body` into `held` until that has over `most` bytes, and tells whether all of it came, in time.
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

/// The same for a message that may be up to [`LARGEST_MESSAGE`], once there is room for it.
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
            // Pages that are never written cost nothing, whereas each doubling would leave a copy behind.
            held.reserve_exact(room - held.len());
            if read(body, held, most, reservation).await? {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// The body of which `held` was [`read`], from its start.
fn resume(held: Bytes, rest: Body) -> Body {
    let held = stream::iter([Ok(Frame::data(held))]);
    Body::new(StreamBody::new(held.chain(BodyStream::new(rest))))
}
