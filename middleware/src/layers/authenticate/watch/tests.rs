use std::convert::Infallible;
use std::future::pending;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::BodyExt;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};
use tower::{Layer, Service, ServiceBuilder, ServiceExt, service_fn};

use super::test_support::{FakeVerifier, Stream, person, reason, request, send};
use crate::base::body::Body;
use crate::base::clock;
use crate::gate::Gate;
use crate::identity::source::{Source, Sources};
use crate::identity::verifier::Verdict;
use crate::layers::authenticate::AuthenticateLayer;
use crate::layers::inspect::InspectLayer;
use crate::mcp::limits::Limits;
use crate::mcp::refusal::Refusal;
use crate::stage::interruption::Interruption;

const CALL: &str = "tools/call";
const LISTENERS: [&str; 2] = ["GET", "subscriptions/listen"];
const REVOKED: Verdict = Verdict::Invalid(Refusal::RevokedToken);
const OUTAGE: Verdict = Verdict::Unavailable(Refusal::StoreUnavailable);

fn alice() -> Verdict {
    Verdict::Valid(person("alice"))
}

/// Half a second is added, so that whole seconds do not hang on the real clock's drift.
fn expiring_in(seconds: u64) -> Verdict {
    Verdict::Valid(
        person("alice").with_expiry(clock::now() + Duration::from_millis(seconds * 1000 + 500)),
    )
}

async fn open(verifier: &FakeVerifier, what: &str) -> (Gate, Stream) {
    let gate = verifier.gate().build().unwrap();
    let stream = Stream::open(&gate, request("t", what)).await;
    (gate, stream)
}

#[tokio::test(start_paused = true)]
async fn a_stream_whose_credential_holds_has_no_deadline() {
    let verifier = FakeVerifier::always(alice());
    let (_gate, mut stream) = open(&verifier, "GET").await;
    verifier.announce(alice());
    assert_eq!(stream.lasts().await, None);
    stream.pass("data: still here\n\n").await;
}

#[tokio::test(start_paused = true)]
async fn a_withdrawal_ends_every_kind_of_stream_within_a_second() {
    for what in ["GET", "subscriptions/listen", CALL] {
        for age in [0, 100, 250, 10_000] {
            let verifier = FakeVerifier::always(alice());
            let (_gate, stream) = open(&verifier, what).await;
            sleep(Duration::from_millis(age)).await;
            verifier.announce(REVOKED);
            assert_eq!(stream.lasts().await, Some(0), "{what} after {age} ms");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_that_stops_reading_cannot_collect_the_backlog_after_a_withdrawal() {
    let verifier = FakeVerifier::always(alice());
    let (_gate, mut stream) = open(&verifier, "GET").await;
    stream.pass("data: before\n\n").await;
    verifier.announce(REVOKED);
    stream.feed.send("data: after\n\n").unwrap();
    assert_eq!(stream.lasts().await, Some(0));
    assert_eq!(stream.rest().await.unwrap(), "");
}

#[tokio::test(start_paused = true)]
async fn a_silent_withdrawal_ends_a_stream_within_the_cache_lifetime() {
    let verifier = FakeVerifier::always(Verdict::Valid(
        person("alice").fresh_for(Duration::from_secs(20)),
    ));
    let (_gate, stream) = open(&verifier, CALL).await;
    sleep(Duration::from_secs(5)).await;
    verifier.decide(Verdict::Invalid(Refusal::InvalidToken("inactive".into())));
    assert_eq!(stream.lasts().await, Some(15));
}

#[tokio::test(start_paused = true)]
async fn a_token_that_comes_to_name_someone_else_ends_its_stream() {
    let verifier = FakeVerifier::always(alice());
    let (_gate, stream) = open(&verifier, CALL).await;
    verifier.announce(Verdict::Valid(person("bob")));
    assert_eq!(stream.lasts().await, Some(0));
}

#[tokio::test(start_paused = true)]
async fn expiry_ends_listening_streams_and_leaves_a_call_its_grace() {
    for what in LISTENERS {
        let (_gate, stream) = open(&FakeVerifier::always(expiring_in(100)), what).await;
        assert_eq!(stream.lasts().await, Some(100), "{what}");
        assert_eq!(stream.rest().await.unwrap(), "");
    }
    let (_gate, mut stream) = open(&FakeVerifier::always(expiring_in(100)), CALL).await;
    sleep(Duration::from_secs(200)).await;
    stream.pass("data: progress\n\n").await;
    assert_eq!(stream.lasts().await, Some(200));
}

#[tokio::test(start_paused = true)]
async fn a_slow_provider_does_not_delay_expiry() {
    let verifier = FakeVerifier::always(expiring_in(3));
    let (_gate, stream) = open(&verifier, "GET").await;
    *verifier.delay.lock().unwrap() = Duration::from_secs(60);
    assert_eq!(stream.lasts().await, Some(3));
}

#[tokio::test(start_paused = true)]
async fn an_outage_or_the_providers_word_of_expiry_is_treated_like_expiry() {
    for verdict in [OUTAGE, Verdict::Invalid(Refusal::ExpiredToken)] {
        for (what, seconds) in [("GET", 0), (CALL, 300)] {
            let verifier = FakeVerifier::always(alice());
            let (_gate, stream) = open(&verifier, what).await;
            verifier.announce(verdict.clone());
            assert_eq!(stream.lasts().await, Some(seconds), "{what}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_outlasts_an_outage_that_ends_in_time() {
    let verifier = FakeVerifier::always(alice());
    let (_gate, stream) = open(&verifier, CALL).await;
    for _ in 0..2 {
        verifier.announce(OUTAGE);
        sleep(Duration::from_secs(200)).await;
        verifier.decide(alice());
        sleep(Duration::from_secs(2)).await;
    }
    assert_eq!(stream.lasts().await, None);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_has_not_answered_yet_is_interrupted_without_a_401() {
    let verifier = FakeVerifier::always(alice());
    let gate = verifier.gate().build().unwrap();
    let start = Instant::now();
    let response = send(&gate, request("t", CALL), async move {
        verifier.announce(REVOKED);
        pending().await
    });
    let response = response.await;
    assert_eq!(
        (response.status().as_u16(), reason(&response)),
        (403, "call-interrupted")
    );
    assert!(start.elapsed() < Duration::from_secs(1));
}

#[tokio::test(start_paused = true)]
async fn a_cut_call_is_told_why_unless_that_would_damage_an_event() {
    for (chunks, told) in [
        (&[][..], true),
        (&["data: a\n\n"], true),
        (&["data: a\r\n", "\r", "\n"], true),
        (&["data: a\n\n", "data: b"], false),
        (&["data: a\r\n"], false),
    ] {
        let verifier = FakeVerifier::always(alice());
        let (_gate, mut stream) = open(&verifier, CALL).await;
        for chunk in chunks {
            stream.pass(chunk).await;
        }
        verifier.announce(REVOKED);
        let rest = stream.rest().await.unwrap();
        assert_eq!(rest.is_empty(), !told, "{chunks:?}");
        assert_eq!(
            rest.contains(r#""id":7,"error""#) && rest.contains("call-interrupted"),
            told,
            "{rest}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_cut_json_body_does_not_look_complete() {
    let verifier = FakeVerifier::always(alice());
    let gate = verifier.gate().build().unwrap();
    let mut stream = Stream::of_type("application/json", &gate, request("t", CALL)).await;
    stream.pass("{").await;
    verifier.announce(REVOKED);
    assert_eq!(stream.lasts().await, Some(0));
    assert!(!stream.body.is_end_stream());
    assert_eq!(stream.rest().await, None);
}

#[tokio::test(start_paused = true)]
async fn a_successor_judges_the_streams_that_it_inherits() {
    let (first, stream) = open(&FakeVerifier::always(alice()), "GET").await;
    let second = FakeVerifier::always(alice()).gate().build().unwrap();
    first.hand_over(Some(&second));
    assert_eq!(stream.lasts().await, None);
    second.hand_over(Some(&FakeVerifier::always(REVOKED).gate().build().unwrap()));
    assert_eq!(stream.lasts().await, Some(0));
}

#[tokio::test(start_paused = true)]
async fn handing_back_to_a_retired_gate_ends_the_streams() {
    let (first, stream) = open(&FakeVerifier::always(alice()), "GET").await;
    let second = FakeVerifier::always(alice()).gate().build().unwrap();
    first.hand_over(Some(&second));
    second.hand_over(Some(&first));
    assert_eq!(stream.lasts().await, Some(0));
}

#[tokio::test(start_paused = true)]
async fn removing_the_route_ends_a_call_even_in_its_grace() {
    let (gate, stream) = open(&FakeVerifier::always(expiring_in(1)), CALL).await;
    sleep(Duration::from_secs(60)).await;
    gate.hand_over(None);
    assert_eq!(stream.lasts().await, Some(0));
}

#[tokio::test(start_paused = true)]
async fn draining_ends_listeners_and_lets_calls_finish() {
    let (gate, listener) = open(&FakeVerifier::always(alice()), "GET").await;
    let call = Stream::open(&gate, request("t", CALL)).await;
    gate.drain();
    assert_eq!(
        (listener.lasts().await, call.lasts().await),
        (Some(0), None)
    );
}

#[tokio::test(start_paused = true)]
async fn a_dropped_stream_leaves_no_watcher_behind() {
    let verifier = FakeVerifier::always(alice());
    let (_gate, Stream { feed, body }) = open(&verifier, "GET").await;
    sleep(Duration::from_secs(1)).await;
    assert_eq!(verifier.news.receiver_count(), 1);
    drop(body);
    assert!(feed.is_closed());
    sleep(Duration::from_secs(1)).await;
    assert_eq!(verifier.news.receiver_count(), 0);
}

#[tokio::test(start_paused = true)]
async fn an_open_stream_does_not_hold_its_body_against_the_budget() {
    // Bodies under 2 KiB are not counted, and those over 4 KiB are kept by name only.
    for size in [3 << 10, 20 << 10] {
        // Small messages get a quarter of the budget, so there is room for one such body and not
        // for two.
        let limits = Limits::default().buffered(size * 6);
        let gate = FakeVerifier::always(alice()).gate().limits(limits);
        let gate = gate.build().unwrap();
        let large_call = || {
            let params =
                serde_json::json!({"name": "work", "arguments": {"text": "x".repeat(size)}});
            let message =
                format!(r#"{{"jsonrpc":"2.0","id":7,"method":"{CALL}","params":{params}}}"#);
            request("t", CALL).map(|_| Body::from(message))
        };

        // A call whose reply has not begun does hold its body.
        let mut unanswered = Box::pin(send(&gate, large_call(), pending()));
        assert!(
            timeout(Duration::from_secs(1), &mut unanswered)
                .await
                .is_err()
        );
        let refused = send(&gate, large_call(), async { Response::default() }).await;
        assert_eq!(reason(&refused), "overloaded");
        drop(unanswered);

        let mut first = Stream::open(&gate, large_call()).await;
        let mut second = Stream::open(&gate, large_call()).await;
        first.pass("data: one\n\n").await;
        second.pass("data: two\n\n").await;
    }
}

/// A body that declares its length, and whose bytes never come.
struct Late;

impl http_body::Body for Late {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Pending
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(100)
    }
}

#[tokio::test(start_paused = true)]
async fn a_late_body_of_known_length_counts_against_its_caller_and_ends_with_the_credential() {
    let verifier = FakeVerifier::always(alice());
    let limits = Limits::default().requests_per_caller(1);
    let gate = verifier.gate().limits(limits).build().unwrap();
    let call = async || {
        send(&gate, request("t", CALL), async {
            Response::new(Body::new(Late))
        })
        .await
    };

    let first = call().await;
    assert_eq!(first.body().size_hint().exact(), Some(100));
    assert_eq!(reason(&call().await), "overloaded");
    drop(first);
    let second = call().await;
    assert_eq!(reason(&second), "");

    verifier.announce(REVOKED);
    let body = timeout(Duration::from_secs(1), second.into_body().collect()).await;
    assert!(body.expect("it should have ended").is_err());
}

#[tokio::test(start_paused = true)]
async fn the_unread_rest_of_a_large_body_is_withheld_after_a_withdrawal() {
    let verifier = FakeVerifier::always(alice());
    let gate = verifier.gate().build().unwrap();
    let reply = Response::new(Body::from("x".repeat(1 << 20)));
    let mut body = send(&gate, request("t", CALL), async { reply })
        .await
        .into_body();
    assert!(body.frame().await.unwrap().is_ok());
    verifier.announce(REVOKED);
    sleep(Duration::from_secs(1)).await;
    assert!(body.frame().await.unwrap().is_err());
}

#[tokio::test(start_paused = true)]
async fn a_credential_layer_that_is_mounted_alone_ends_a_late_body_and_knows_a_listener() {
    let listening = ("subscriptions/listen", 10);
    for (what, seconds) in [listening, (CALL, 310)] {
        let service = ServiceBuilder::new()
            .layer(AuthenticateLayer::new(FakeVerifier::always(expiring_in(10))).unwrap())
            .layer(InspectLayer::default())
            .service_fn(async |_| Ok::<_, Infallible>(Response::new(Late)));
        let start = Instant::now();
        let response = service.oneshot(request("t", what)).await.unwrap();
        assert!(response.into_body().collect().await.is_err());
        assert_eq!(start.elapsed().as_secs(), seconds, "{what}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_grace_does_not_outlast_a_reload_that_shuts_the_caller_out() {
    let gate = |sources: Sources| Gate::builder("http://localhost/mcp", sources);
    for has_expired in [true, false] {
        for change in ["none", "denied", "source", "issuer", "scope"] {
            let verifier = FakeVerifier::always(expiring_in(if has_expired { 1 } else { 9_999 }));
            let (first, stream) = open(&verifier, CALL).await;
            if !has_expired {
                verifier.announce(OUTAGE);
            }
            sleep(Duration::from_secs(60)).await;

            let same = Sources::from(Source::new("test", verifier.clone()));
            let second = match change {
                "denied" => gate(same.deny_users(["alice"])),
                "source" => gate(Source::new("other", verifier.clone()).into()),
                "scope" => gate(same).required_scopes(["admin"]),
                "issuer" => {
                    let mut moved = verifier.clone();
                    moved.issuer = "https://elsewhere.example";
                    moved.gate()
                }
                _ => gate(same),
            };
            first.hand_over(Some(&second.build().unwrap()));
            let seconds = stream.lasts().await.unwrap();
            assert_eq!(seconds == 0, change != "none", "{change}: {seconds} s");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_revocation_ends_a_call_whose_token_has_expired() {
    let verifier = FakeVerifier::always(expiring_in(1));
    let (_gate, stream) = open(&verifier, CALL).await;
    sleep(Duration::from_secs(60)).await;
    verifier.announce(REVOKED);
    assert_eq!(stream.lasts().await, Some(0));
}

#[cfg(feature = "rules")]
#[tokio::test(start_paused = true)]
async fn a_large_call_ends_when_new_rules_would_have_to_read_its_arguments() {
    use crate::policy::rules::{Rule, Rules};

    // A rule is written as its effect and tool, and then the owner that its condition asks for, if
    // it has one.
    let gate = |rules: &[&str]| {
        let rules = rules.iter().map(|text| {
            let words: Vec<_> = text.split(' ').collect();
            let rule = if words[0] == "allow" {
                Rule::allow()
            } else {
                Rule::deny()
            };
            let rule = rule.tools([words[1]]).unwrap();
            match words.get(2) {
                Some(owner) => rule.when(&format!("args.owner == '{owner}'")).unwrap(),
                None => rule,
            }
        });
        let gate = FakeVerifier::always(alice()).gate();
        gate.policy(Rules::new(rules)).build().unwrap()
    };
    let cases: [(&[&str], &[&str], bool); 8] = [
        (&["allow *"], &["allow *", "deny work"], true),
        (&["allow *"], &["allow *", "deny work me"], true),
        (&["allow *"], &["allow work you"], true),
        (&["allow work me"], &["allow work you"], true),
        (&["allow *", "allow work you"], &["allow work you"], true),
        (&["allow *"], &["allow *", "deny other me"], false),
        (&["allow work me"], &["allow *"], false),
        (&["allow work me"], &["deny other", "allow work me"], false),
    ];
    for (before, after, ends) in cases {
        let arguments = serde_json::json!({"owner": "me", "text": "x".repeat(5_000)});
        let params = serde_json::json!({"name": "work", "arguments": arguments});
        let message = format!(r#"{{"jsonrpc":"2.0","id":7,"method":"{CALL}","params":{params}}}"#);
        let first = gate(before);
        let stream = Stream::open(&first, request("t", CALL).map(|_| message.into())).await;
        first.hand_over(Some(&gate(after)));
        assert_eq!(
            stream.lasts().await.is_some(),
            ends,
            "{before:?} to {after:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_dropped_service_can_tell_an_interruption_from_a_client_that_hung_up() {
    /// Reports the cause as it is at the moment of the drop.
    struct Work(Interruption, mpsc::UnboundedSender<Option<&'static str>>);
    impl Drop for Work {
        fn drop(&mut self) {
            self.1.send(self.0.cause()).unwrap();
        }
    }

    for has_answered in [false, true] {
        for cause in [None, Some("revoked-token")] {
            let verifier = FakeVerifier::always(alice());
            let (report, mut reports) = mpsc::unbounded_channel();
            let service = service_fn(move |mut request: Request<Body>| {
                let work = Work(request.extensions_mut().remove().unwrap(), report.clone());
                async move {
                    if !has_answered {
                        pending::<()>().await;
                    }
                    Ok::<_, Infallible>(Response::new(Late.inspect_frame(move |_| {
                        let _lives_as_long_as_the_body = &work;
                    })))
                }
            });
            let mut service = verifier.gate().build().unwrap().layer(service);
            let call = service.call(request("t", CALL));
            let client = tokio::spawn(async {
                let _response = call.await;
                pending::<()>().await;
            });
            sleep(Duration::from_secs(1)).await;
            match cause {
                Some(_) => verifier.announce(REVOKED),
                None => client.abort(),
            }
            assert_eq!(reports.recv().await, Some(cause), "{has_answered}");
        }
    }
}

#[cfg(feature = "rules")]
#[tokio::test(start_paused = true)]
async fn new_rules_end_a_request_that_still_waits_for_its_reply_even_in_its_grace() {
    use crate::policy::rules::{Rule, Rules};

    let cases = [
        (CALL, 9_999, "work", true),
        (CALL, 1, "work", true),
        (CALL, 1, "other", false),
        ("GET", 9_999, "other", true),
    ];
    for (what, lifetime, denied, ends) in cases {
        let verifier = FakeVerifier::always(expiring_in(lifetime));
        let first = verifier.gate().build().unwrap();
        let mut call = Box::pin(send(&first, request("t", what), pending()));
        assert!(timeout(Duration::from_secs(60), &mut call).await.is_err());

        let rules = Rules::new([Rule::allow(), Rule::deny().tools([denied]).unwrap()]);
        first.hand_over(Some(&verifier.gate().policy(rules).build().unwrap()));
        let response = timeout(Duration::from_secs(1), call).await.ok();
        let expected = ends.then_some("call-interrupted");
        assert_eq!(
            response.as_ref().map(reason),
            expected,
            "{what} {lifetime} {denied}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_small_calls_does_not_go_before_another_callers_one() {
    let verifier = FakeVerifier::new(|token| Verdict::Valid(person(token)));
    let gate = verifier.gate().build().unwrap();
    let (arrive, mut arrivals) = mpsc::unbounded_channel();
    let callers = [["noisy"; 400].as_slice(), &["quiet"]].concat();
    for caller in callers {
        let gate = gate.clone();
        let arrive = arrive.clone();
        let request = request(caller, CALL);
        let is_quiet = caller == "quiet";
        let hang = async move {
            arrive.send(is_quiet).unwrap();
            pending().await
        };
        tokio::spawn(async move { send(&gate, request, hang).await });
    }
    let mut order = Vec::new();
    while order.len() < 401 {
        order.push(arrivals.recv().await.unwrap());
    }
    let place = order.iter().position(|is_quiet| *is_quiet).unwrap();
    assert!(place < 200, "{place}");
}
