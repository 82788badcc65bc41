//! Event ids carry a MAC over their owner, so that nobody resumes a stream of someone else's.
//!
//! The official SDKs' event stores replay whichever stream an id belongs to, in any session.

use std::pin::Pin;
use std::sync::LazyLock;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, ETAG};
use http::{HeaderValue, Method, Response};
use http_body::Frame;
use memchr::memmem::Finder;

use super::key::{Handle, Owner};
use crate::base::body::{Body, BoxError, is_event_stream};
use crate::base::headers::{Repeated, only};
pub(super) use crate::mcp::protocol::LAST_EVENT_ID;
use crate::mcp::refusal::Refusal;
use crate::mcp::reply;
use crate::mcp::sse::{Field, Token, Tokenizer};
use crate::policy::started_by::StartedBy;
use crate::stage::Call;

/// A longer id gets no MAC, so it resumes nothing.
const LONGEST_ID: usize = 4096;

/// Checks that the request's `Last-Event-ID` is `owner`'s, puts the service's own id in the header,
/// and records which call started that stream.
pub(super) fn open(call: &mut Call, owner: &Owner) -> Result<(), Refusal> {
    let headers = call.request.headers_mut();
    let presented = only(headers, &LAST_EVENT_ID).map_err(|Repeated| {
        Refusal::BadRequest("send one Last-Event-ID header, not several".into())
    })?;
    match presented {
        Some(sealed) if call.method == Method::GET && !sealed.is_empty() => {
            let (id, started_by) = owner
                .open_with(Handle::Event, sealed.as_bytes())
                .ok_or(Refusal::UnknownStream)?;
            headers.insert(
                LAST_EVENT_ID,
                HeaderValue::from_bytes(id).map_err(|_| Refusal::UnknownStream)?,
            );
            call.resumes.push(started_by);
        }
        Some(_) => {
            headers.remove(LAST_EVENT_ID);
        }
        None => {}
    }
    Ok(())
}

/// Returns whether `response` may hold an event id.
pub(super) fn may_be_in(response: &Response<Body>) -> bool {
    static ID: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new("id:"));
    is_event_stream(response.headers())
        && response
            .body()
            .whole()
            .is_none_or(|bytes| ID.find(bytes).is_some())
}

/// Adds the MAC to each id of an event stream.
pub(super) fn seal(
    mut response: Response<Body>,
    owner: Owner,
    started_by: StartedBy,
) -> Response<Body> {
    response.headers_mut().remove(CONTENT_LENGTH);
    response.headers_mut().remove(ETAG);
    let mut lines = IdLines::new(owner, started_by);
    response.map(|body| match body.whole() {
        // A small body that is in memory stays there, so that the credential layer need not watch
        // it.
        Some(bytes) if bytes.len() <= reply::PEEK => lines.seal(bytes.clone()).into(),
        _ => Body::new(SealedIds { body, lines }),
    })
}

/// Appends a MAC to each `id` line of an event stream. It delays nothing, since the MAC goes where
/// the line ends.
struct IdLines {
    owner: Owner,
    started_by: StartedBy,
    tokenizer: Tokenizer,
    /// The current `id` line's value so far, cut off one byte past [`LONGEST_ID`].
    id: Vec<u8>,
}

impl IdLines {
    fn new(owner: Owner, started_by: StartedBy) -> Self {
        Self {
            owner,
            started_by,
            tokenizer: Tokenizer::default(),
            id: Vec::new(),
        }
    }

    /// Returns the next chunk of the stream, with a MAC before the end of each `id` line.
    fn seal(&mut self, chunk: Bytes) -> Bytes {
        let mut sealed = Vec::new();
        let mut copied = 0;
        let mut unread = &chunk[..];
        while let Some(token) = self.tokenizer.next_token(&mut unread) {
            match token {
                Token::Value(Field::Id, part) => {
                    let room = LONGEST_ID + 1 - self.id.len();
                    self.id.extend(part.iter().take(room));
                }
                Token::EndOfField(Field::Id) => {
                    if let Some(suffix) = self.suffix() {
                        let line_end = chunk.len() - unread.len() - 1;
                        sealed.extend_from_slice(&chunk[copied..line_end]);
                        sealed.extend_from_slice(suffix.as_bytes());
                        copied = line_end;
                    }
                    self.id.clear();
                }
                _ => {}
            }
        }
        if sealed.is_empty() {
            return chunk;
        }
        sealed.extend_from_slice(&chunk[copied..]);
        sealed.into()
    }

    /// Returns the text to append to the current id, or `None` if the id is empty or too long.
    fn suffix(&self) -> Option<String> {
        // The id comes back in a header, which loses leading spaces.
        let id = self.id.trim_ascii_start();
        if id.is_empty() || self.id.len() > LONGEST_ID {
            return None;
        }
        Some(self.owner.suffix_with(Handle::Event, id, &self.started_by))
    }
}

struct SealedIds {
    body: Body,
    lines: IdLines,
}

impl http_body::Body for SealedIds {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Self { body, lines } = self.get_mut();
        let frame = ready!(Pin::new(body).poll_frame(cx));
        Poll::Ready(frame.map(|frame| Ok(frame?.map_data(|chunk| lines.seal(chunk)))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;
    use crate::identity::test_support::user;
    use crate::layers::session::SessionKey;

    proptest! {
        #![proptest_config(crate::base::test_support::seeded())]

        #[test]
        fn each_id_and_nothing_else_is_sealed_wherever_the_stream_is_split(
            lines in prop::collection::vec((
                select(vec!["id: 7", "id:a.b", "id:  x ", "id:", "id", "ids: 1", "data: id: 1", ": id: 1", ""]),
                select(vec!["\n", "\r", "\r\n"]),
            ), 0..8),
            bom in select(vec!["", "\u{feff}"]),
            size in 1..30_usize,
        ) {
            let owner = Owner::new(&SessionKey::new(&[7; 32]).unwrap(), &"/mcp".into(), &user("alice"));
            let suffix = |line: &str| match line {
                "id: 7" => owner.suffix_with(Handle::Event, b"7", &StartedBy::default()),
                "id:a.b" => owner.suffix_with(Handle::Event, b"a.b", &StartedBy::default()),
                "id:  x " => owner.suffix_with(Handle::Event, b"x ", &StartedBy::default()),
                _ => String::new(),
            };
            let sent: String = lines.iter().flat_map(|(line, end)| [*line, end]).collect();
            let expected: String = lines.iter().map(|(line, end)| [line, &*suffix(line), end].concat()).collect();
            let sent = format!("{bom}{sent}");
            let expected = format!("{bom}{expected}");
            let mut ids = IdLines::new(owner, StartedBy::default());
            let got = sent.as_bytes().chunks(size).flat_map(|chunk| ids.seal(Bytes::copy_from_slice(chunk)));
            prop_assert_eq!(String::from_utf8(got.collect()).unwrap(), expected);
        }
    }
}
