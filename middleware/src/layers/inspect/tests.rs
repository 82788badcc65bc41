use std::convert::Infallible;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use http::Request;
use http_body::{Frame, SizeHint};
use http_body_util::StreamBody;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::base::body::Body;
use crate::layers::guard::AntiSpoofLayer;
use crate::mcp::limits;
use crate::mcp::refusal::Refusal;
use crate::stage::read;

fn posted(chunks: impl futures_util::Stream<Item = Bytes> + Send + 'static) -> Request<Body> {
    let body = StreamBody::new(chunks.map(|chunk| Ok::<_, Infallible>(Frame::data(chunk))));
    Request::post("/")
        .header("content-type", "application/json")
        .body(Body::new(body))
        .unwrap()
}

async fn read_as(
    user: &str,
    mut request: Request<Body>,
    limits: &Limits,
) -> Result<Bytes, Refusal> {
    read::json_body(
        &mut request,
        limits,
        limits.reserve(crate::base::share::Holder::of(user)),
    )
    .await
}

#[tokio::test(start_paused = true)]
async fn a_trickle_does_not_extend_the_time_for_a_body() {
    let trickle = stream::repeat(()).then(async |()| {
        tokio::time::sleep(Duration::from_secs(1)).await;
        Bytes::from_static(b" ")
    });
    let start = tokio::time::Instant::now();
    assert_eq!(
        read_as("alice", posted(trickle), &Limits::default()).await,
        Err(Refusal::RequestTimeout)
    );
    assert_eq!(start.elapsed().as_secs(), 30);
}

#[tokio::test]
async fn a_body_counts_against_its_caller_and_the_whole_until_its_last_copy_is_gone() {
    let limits = Limits::default();
    let read = async |user: &str, size| {
        read_as(
            user,
            posted(stream::iter([vec![b' '; size].into()])),
            &limits,
        )
        .await
    };
    let mut copies = Vec::new();
    for user in ["a", "b", "c", "d", "e", "f"].repeat(4) {
        copies.extend(read(user, 4 << 20).await.map(|body| body.slice(..1)));
    }
    assert_eq!(
        (copies.len(), read("a", 4 << 20).await.unwrap_err().reason()),
        (10, "overloaded")
    );
    for (user, size) in [("a", 90), ("a", 100 << 10), ("quiet", 4 << 20)] {
        assert!(read(user, size).await.is_ok());
    }
    drop(copies);
    assert!(read("a", 4 << 20).await.is_ok());
}

#[tokio::test]
async fn a_declared_length_takes_little_of_the_budget_until_its_bytes_come() {
    struct Stalled(Option<Bytes>);
    impl http_body::Body for Stalled {
        type Data = Bytes;
        type Error = Infallible;

        fn poll_frame(
            mut self: Pin<&mut Self>,
            _: &mut Context<'_>,
        ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
            self.0.take().map_or(Poll::Pending, |first| {
                Poll::Ready(Some(Ok(Frame::data(first))))
            })
        }

        fn size_hint(&self) -> SizeHint {
            SizeHint::with_exact(160_000)
        }
    }
    let limits = Limits::default().body(160_000).unwrap().buffered(640_000);
    let spaces = |count| Bytes::from(vec![b' '; count]);
    for (sent, fits) in [(10_000, true), (10_001, false)] {
        let request = posted(stream::empty()).map(|_| Body::new(Stalled(Some(spaces(sent)))));
        let mut stalled = pin!(read_as("alice", request, &limits));
        assert!((&mut stalled).now_or_never().is_none());
        let other = read_as("bob", posted(stream::iter([spaces(150_000)])), &limits).await;
        assert_eq!(other.is_ok(), fits);
    }
}

#[test]
fn a_method_is_unescaped_only_once() {
    let message = Message::parse(
        r#"{"jsonrpc":"2.0","id":0,"method":"tools/c\\all"}"#,
        &Limits::default(),
    );
    assert_eq!(message.unwrap().method(), Some("tools/c\\all"));
}

/// Arguments that are built from few keys, so that guarded ones turn up at every depth.
fn any_arguments() -> impl Strategy<Value = Value> {
    let object = |values: BoxedStrategy<Value>| {
        let key =
            prop::sample::select(["from", "FROM", "agent", "authorLogin", "to", "x"].as_slice());
        prop::collection::btree_map(key, values, 0..3).prop_map(|map| json!(map))
    };
    let value = Just(json!("\"from\":")).prop_recursive(3, 12, 3, move |inner| {
        prop_oneof![
            object(inner.clone().boxed()),
            prop::collection::vec(inner, 0..3).prop_map(Value::from)
        ]
    });
    object(value.boxed())
}

/// Every path of keys in `value`, in lower case.
fn paths(value: &Value, above: &str) -> Vec<String> {
    match value {
        Value::Array(items) => items.iter().flat_map(|item| paths(item, above)).collect(),
        Value::Object(map) => map
            .iter()
            .flat_map(|(key, item)| {
                let path = format!("{above}.{}", key.to_lowercase());
                [paths(item, &path), vec![path]].concat()
            })
            .collect(),
        _ => Vec::new(),
    }
}

#[test]
fn json_in_a_string_that_is_too_deep_to_follow_is_refused() {
    let is_refused = |depth: usize| {
        let agent = r#"{"a":"#.repeat(depth) + "0" + &"}".repeat(depth);
        let params = json!({"name": "post", "arguments": {"agent": agent}});
        let call = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params});
        let message = Message::parse(call.to_string(), &Limits::default()).unwrap();
        AntiSpoofLayer::default().check(&message).is_err()
    };
    assert!(!is_refused(limits::DEEPEST) && is_refused(2 * limits::DEEPEST));
}

proptest! {
    #![proptest_config(crate::base::test_support::seeded())]

    #[test]
    fn the_guard_refuses_exactly_the_calls_with_a_guarded_path(arguments in any_arguments(), tool in "\\PC{1,8}", nested: bool) {
        let call = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool, "arguments": arguments}});
        let parsed = Message::parse(format!("{call:#}"), &Limits::default()).unwrap();
        prop_assert_eq!(parsed.tool(), Some(tool.as_str()));
        prop_assert_eq!(&serde_json::from_str::<Value>(parsed.arguments().unwrap()).unwrap(), &arguments);

        let is_guarded = |path: &String| [".from", ".agent.authorlogin"].iter().any(|key| if nested { path.ends_with(key) } else { path == key });
        let guard = AntiSpoofLayer::new(["from", "agent.authorLogin"]).unwrap().nested(nested);
        prop_assert_eq!(guard.check(&parsed).is_err(), paths(&arguments, "").iter().any(is_guarded));
    }
}
