//! A filtered reply is the same however it is split, shows no hidden entry, and loses nothing else.
//!
//! An input is a byte that picks the request and the media type, a byte that picks the size of the chunks,
//! and then the upstream's reply.

#![no_main]

use std::convert::Infallible;
use std::sync::LazyLock;

use bytes::Bytes;
use futures_util::stream;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use libfuzzer_sys::fuzz_target;
use seatgate::{
    Action, AuthenticateLayer, Body, Decision, Identity, Policy, PolicyLayer, Refusal, Target,
};
use seatgate_fuzz::{Anyone, RUNTIME, Tree, call};
use tower::ServiceBuilder;

const BOM: char = '\u{feff}';
const LISTS: [(&str, &str); 4] = [
    ("tools", "name"),
    ("prompts", "name"),
    ("resources", "uri"),
    ("resourceTemplates", "uriTemplate"),
];
/// The method, the body, and whether a reply that cannot be read is withheld.
const REQUESTS: [(&str, &str, bool); 4] = [
    (
        "POST",
        r#"{"jsonrpc":"2.0","id":1,"method":"tools/list"}"#,
        true,
    ),
    (
        "POST",
        r#"{"jsonrpc":"2.0","id":1,"method":"resources/list"}"#,
        true,
    ),
    ("GET", "", true),
    ("POST", r#"{"jsonrpc":"2.0","id":1,"method":"ping"}"#, false),
];

static LAYERS: LazyLock<(AuthenticateLayer, PolicyLayer)> = LazyLock::new(|| {
    (
        AuthenticateLayer::new(Anyone).expect("a layer"),
        PolicyLayer::new(ShowsOk),
    )
});

fuzz_target!(|bytes: &[u8]| {
    let [kind, size, reply @ ..] = bytes else {
        return;
    };
    let (method, body, strict) = REQUESTS[usize::from(kind % 4)];
    let is_stream = kind & 12 != 12;
    let filter = |size| filtered(method, body, is_stream, reply, size);
    let whole = filter(usize::MAX);
    let split = filter(usize::from(size % 16) + 1);
    assert!(
        whole == split,
        "whole: {}\nsplit: {}",
        whole.escape_ascii(),
        split.escape_ascii()
    );

    let sent = String::from_utf8_lossy(reply);
    let got = String::from_utf8_lossy(&whole);
    let read = |text: &str, any_mark| {
        if is_stream {
            events(text, any_mark)
        } else {
            vec![Event {
                data: text.to_owned(),
                ..Event::default()
            }]
        }
    };
    for event in [read(&got, false), read(&got, true)]
        .iter()
        .flatten()
        .filter(|_| strict)
    {
        assert_eq!(
            view(&event.data, true),
            view(&event.data, false),
            "a hidden entry is in {got:?}"
        );
    }
    if !got.contains("upstream-invalid") {
        let sent = read(&sent, true);
        let got = read(&got, true);
        assert_eq!(sent.len(), got.len(), "{sent:?} became {got:?}");
        for (sent, got) in sent.iter().zip(&got) {
            let is_filtered =
                view(&got.data, false).is_some_and(|got| Some(got) == view(&sent.data, true));
            assert!(
                sent.fields == got.fields && (is_filtered || sent.data == got.data),
                "{sent:?} became {got:?}"
            );
        }
    }
});

struct ShowsOk;

impl Policy for ShowsOk {
    async fn decide(&self, _: &Identity, _: &Action<'_>) -> Result<Decision, Refusal> {
        Ok(Decision::allow())
    }

    fn lists(&self, _: &Identity, target: Target<'_>) -> bool {
        target.name().starts_with("ok")
    }
}

/// What the client gets when the upstream sends `reply` in chunks of `size`.
fn filtered(method: &str, body: &str, is_stream: bool, reply: &[u8], size: usize) -> Bytes {
    let chunks: Vec<Bytes> = reply.chunks(size).map(Bytes::copy_from_slice).collect();
    let upstream = move |_: Request<Body>| {
        let frames = chunks
            .clone()
            .into_iter()
            .map(|chunk| Ok::<_, Infallible>(Frame::data(chunk)));
        let response = Response::builder()
            .header(
                CONTENT_TYPE,
                if is_stream {
                    "text/event-stream"
                } else {
                    "application/json"
                },
            )
            .body(StreamBody::new(stream::iter(frames)));
        std::future::ready(Ok(response.expect("a response")))
    };
    let request = Request::builder()
        .method(method)
        .header(AUTHORIZATION, "Bearer alice")
        .header(CONTENT_TYPE, "application/json")
        .header("mcp-session-id", "1")
        .body(Body::from(body.to_owned()));
    let service = ServiceBuilder::new()
        .layer(&LAYERS.0)
        .layer(&LAYERS.1)
        .service_fn(upstream);
    let response = call(service, request.expect("a request"));
    let reply = RUNTIME.block_on(response.into_body().collect());
    // The task that watched the stream is freed only when the runtime gets a turn.
    RUNTIME.block_on(tokio::task::yield_now());
    reply.expect("a whole reply").to_bytes()
}

#[derive(Debug, Default)]
struct Event {
    /// The values of `id`, `event` and `retry` since the event before.
    fields: Vec<String>,
    data: String,
}

/// The events of a stream by the HTML standard, and one that its end cuts short. With `any_mark`, a
/// byte-order mark is skipped on every line, as by clients that decode line by line.
fn events(stream: &str, any_mark: bool) -> Vec<Event> {
    let stream = stream.replace("\r\n", "\n").replace('\r', "\n");
    let mut events = Vec::new();
    let mut fields = Vec::new();
    let mut data = Vec::new();
    for (number, line) in stream.split('\n').chain([""]).enumerate() {
        let line = line
            .strip_prefix(BOM)
            .filter(|_| any_mark || number == 0)
            .unwrap_or(line);
        match line.split_once(':').unwrap_or((line, "")) {
            ("data", value) => data.push(value.strip_prefix(' ').unwrap_or(value)),
            ("id" | "event" | "retry", _) => fields.push(line.to_owned()),
            _ if line.is_empty() && !data.is_empty() => {
                events.push(Event {
                    fields: std::mem::take(&mut fields),
                    data: std::mem::take(&mut data).join("\n"),
                });
            }
            _ => {}
        }
    }
    events
}

/// The message or batch without `cacheScope`, which the filter sets, and with `hide`, without hidden entries.
fn view(data: &str, hide: bool) -> Option<Tree<'_>> {
    let mut tree = Tree::parse(data.trim_start_matches(BOM).trim_ascii())?;
    let messages = match &mut tree {
        Tree::Array(batch) => batch.as_mut_slice(),
        message => std::slice::from_mut(message),
    };
    for result in messages
        .iter_mut()
        .flat_map(|message| named(message, "result"))
    {
        if let Tree::Object(members) = result {
            members.retain(|(key, _)| key != "cacheScope");
        }
        for (list, name) in LISTS.into_iter().filter(|_| hide) {
            for list in named(result, list) {
                let Tree::Array(entries) = list else { continue };
                entries.retain(|entry| {
                    entry
                        .get(name)
                        .and_then(Tree::text)
                        .is_some_and(|name| name.starts_with("ok"))
                });
            }
        }
    }
    Some(tree)
}

fn named<'t, 'a>(
    object: &'t mut Tree<'a>,
    name: &'static str,
) -> impl Iterator<Item = &'t mut Tree<'a>> {
    let members = if let Tree::Object(members) = object {
        members.as_mut_slice()
    } else {
        &mut []
    };
    members
        .iter_mut()
        .filter(move |(key, _)| key == name)
        .map(|(_, value)| value)
}
