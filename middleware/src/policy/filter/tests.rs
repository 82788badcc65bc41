use std::convert::Infallible;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderValue, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};
use tower::{Layer, ServiceExt};

use super::*;
use crate::base::body::Body;
use crate::identity::test_support::{backend, post, rpc, text, tool_call, user};
use crate::layers::authorize::PolicyLayer;
use crate::mcp::reply::LARGEST_MESSAGE;
use crate::policy::rules::{Rule, Rules};

const SSE: &str = "text/event-stream";
const JSON: &str = "application/json";

fn only_a() -> Rules {
    let globs = ["a*"];
    Rules::new([Rule::allow()
        .tools(globs)
        .unwrap()
        .prompts(globs)
        .unwrap()
        .resources(globs)
        .unwrap()])
}

fn list_call() -> Request<Body> {
    post(&user("alice"), rpc("tools/list", json!({})))
}

fn resumption() -> Request<Body> {
    Request::get("/mcp")
        .header("last-event-id", "1")
        .extension(user("alice"))
        .body(Body::default())
        .unwrap()
}

fn result(members: &str) -> String {
    format!(r#"{{"jsonrpc":"2.0","id":1,"result":{{{members}}}}}"#)
}

async fn respond(
    rules: Rules,
    request: Request<Body>,
    kind: &'static str,
    chunks: Vec<Vec<u8>>,
) -> Response<Body> {
    let service = PolicyLayer::new(rules).layer(backend(move || {
        let frames = chunks
            .clone()
            .into_iter()
            .map(|chunk| Ok::<_, Infallible>(Frame::data(chunk.into())));
        let body = Body::new(StreamBody::new(stream::iter(frames)));
        Response::builder()
            .header("content-type", kind)
            .body(body)
            .unwrap()
    }));
    service.oneshot(request).await.unwrap()
}

async fn filtered(request: Request<Body>, kind: &'static str, reply: &str) -> String {
    text(respond(only_a(), request, kind, vec![reply.into()]).await).await
}

#[tokio::test]
async fn what_is_kept_stays_byte_for_byte() {
    let a = r#"{ "x":1.10e+400, "n\u0061me" : "\u0061" }"#;
    let b = r#"{"name":"b","x":{"name":"a"}}"#;
    for (sent, expected) in [
        (format!("[ {a} ,\n{a} ]"), format!("[ {a} ,\n{a} ]")),
        (
            format!("[ {b}, {b}, {a} , {b},  {a}, {b} ]"),
            format!("[ {a},  {a} ]"),
        ),
        (format!("[{b},7,{{}},{{\"name\":1}}]"), "[]".to_owned()),
    ] {
        let page = |tools| result(&format!(r#""z":-0.0, "tools": {tools} ,"nextCursor":"""#));
        assert_eq!(
            filtered(list_call(), JSON, &page(sent)).await,
            page(expected)
        );
    }
}

#[tokio::test]
async fn every_kind_of_list_is_filtered() {
    for (method, array, key) in [
        ("prompts/list", "prompts", "name"),
        ("resources/list", "resources", "uri"),
        (
            "resources/templates/list",
            "resourceTemplates",
            "uriTemplate",
        ),
    ] {
        let sent = result(&format!(
            r#""{array}":[{{"{key}":"b:1"}},{{"{key}":"a:1"}}]"#
        ));
        let request = post(&user("alice"), rpc(method, json!({})));
        assert_eq!(
            filtered(request, JSON, &sent).await,
            result(&format!(r#""{array}":[{{"{key}":"a:1"}}]"#))
        );
    }
}

#[tokio::test]
async fn modern_lists_and_reads_are_private_even_if_nothing_was_taken_out() {
    for (sent, expected) in [
        (
            r#""cacheScope":"public","tools":[]"#,
            r#""cacheScope":"private","tools":[]"#,
        ),
        (
            r#""resultType":"complete","tools":[]"#,
            r#""resultType":"complete","tools":[],"cacheScope":"private""#,
        ),
        (r#""tools":[]"#, r#""tools":[]"#),
    ] {
        assert_eq!(
            filtered(list_call(), JSON, &result(sent)).await,
            result(expected)
        );
    }
    let meta = json!({"io.modelcontextprotocol/protocolVersion": "2026-07-28"});
    let mut read = post(
        &user("alice"),
        rpc("resources/read", json!({"uri": "a:1", "_meta": meta})),
    );
    for (name, value) in [
        ("mcp-protocol-version", "2026-07-28"),
        ("mcp-method", "resources/read"),
        ("mcp-name", "a:1"),
    ] {
        read.headers_mut()
            .insert(name, HeaderValue::from_static(value));
    }
    let sent = result(r#""contents":[],"cacheScope":"public""#);
    assert_eq!(
        filtered(read, JSON, &sent).await,
        sent.replace("public", "private")
    );
}

#[tokio::test]
async fn a_list_that_cannot_be_parsed_is_not_passed_on() {
    let huge = result(&format!(
        r#""tools":[{{"name":"hidden","x":"{}"}}]"#,
        "x".repeat(LARGEST_MESSAGE)
    ));
    for sent in [
        result(r#""tools":[{"name":"hidden"},]"#),
        result(r#""tools":[],"tools":[{"name":"hidden"}]"#),
        result(r#""tools":[{"name":"a","name":"hidden"}]"#),
        result(r#""tools":[],"Tools":[{"name":"hidden"}]"#),
        r#"{"tools":[{"name":"hidden"}]}"#.to_owned(),
        huge,
    ] {
        let event = format!("id: 2\ndata: {sent}\n\n");
        for (request, kind, sent) in [
            (list_call(), JSON, &sent),
            (list_call(), SSE, &event),
            (resumption(), SSE, &event),
        ] {
            let got = filtered(request, kind, sent).await;
            assert!(
                got.contains("upstream-invalid") && !got.contains("hidden"),
                "{got}"
            );
        }
    }
    for sent in [
        result(r#""tools":{"hidden":{}}"#),
        result(r#""items":["hidden"]"#),
        "hidden".to_owned(),
    ] {
        assert_eq!(
            respond(only_a(), list_call(), JSON, vec![sent.into()])
                .await
                .status(),
            502
        );
    }
    assert_eq!(
        filtered(list_call(), SSE, &result(r#""tools":[{"name":"hidden"}]"#)).await,
        ":"
    );
}

#[tokio::test]
async fn withholding_a_line_does_not_join_two_events() {
    let got = filtered(resumption(), SSE, "data: a\r{\n\ndata: b\n\n").await;
    assert_eq!(got, "data: a\r:\n\ndata: b\n\n");
}

#[tokio::test]
async fn a_list_sent_to_another_call_of_the_session_is_filtered_and_other_answers_are_untouched() {
    let call = || {
        let mut request = post(&user("alice"), tool_call("a", "{}"));
        request
            .headers_mut()
            .insert(SESSION_ID, HeaderValue::from_static("s"));
        request
    };
    let list = result(r#""tools":[{"name":"b"}]"#);
    assert_eq!(filtered(call(), JSON, &list).await, result(r#""tools":[]"#));
    for sent in [
        result(r#""structuredContent":{"tools":[{"name":"b"}]}"#),
        result(r#""structuredContent":{"tools":NaN}"#),
        result(&format!(r#""content":"{}""#, "x".repeat(LARGEST_MESSAGE))),
    ] {
        let event = format!("data: {sent}\n\n");
        assert!(filtered(call(), JSON, &sent).await == sent);
        assert!(filtered(call(), SSE, &event).await == event);
    }
}

#[tokio::test]
async fn a_large_event_passes_unread_only_if_it_begins_with_no_list() {
    let call = || {
        let mut request = post(&user("alice"), tool_call("a", "{}"));
        request
            .headers_mut()
            .insert(SESSION_ID, HeaderValue::from_static("s"));
        request
    };
    let large = format!(
        "data: {}\r\n\r\n",
        result(&format!(r#""content":"{}""#, "x".repeat(100_000)))
    );
    let list = |tools| format!("data: {}\n\n", result(&format!(r#""tools":[{tools}]"#)));
    let sent = large.clone() + &list(r#"{"name":"b"}"#);
    for size in [1000, large.len() - 3, usize::MAX] {
        let chunks = sent.as_bytes().chunks(size).map(<[u8]>::to_vec).collect();
        assert!(
            text(respond(only_a(), call(), SSE, chunks).await).await == large.clone() + &list("")
        );
    }
    let read = result(&format!(
        r#""contents":[{{"uri":"b","text":"{}"}}]"#,
        "x".repeat(LARGEST_MESSAGE)
    ));
    for (kind, sent) in [(SSE, format!("data: {read}\n\n")), (JSON, read)] {
        assert!(
            filtered(call(), kind, &sent)
                .await
                .contains("upstream-invalid")
        );
    }
}

#[tokio::test]
async fn comments_and_whole_events_pass_without_waiting_for_more() {
    for sent in [
        ": alive\n",
        "id: 1\ndata:\n\n",
        "data: {\"method\":\"m\"}\r\r",
    ] {
        let first = stream::iter([Ok::<_, Infallible>(Frame::data(Bytes::from(sent)))]);
        let body = Body::new(StreamBody::new(first.chain(stream::pending())));
        let response = Response::builder()
            .header("content-type", SSE)
            .body(body)
            .unwrap();
        let mut events = Filter::for_news(|_| false)
            .apply(
                response,
                crate::Limits::default().reserve(Default::default()),
            )
            .await
            .unwrap()
            .into_body();
        let frame = futures_util::FutureExt::now_or_never(events.frame());
        assert_eq!(frame.unwrap().unwrap().unwrap().into_data().unwrap(), sent);
    }
}

const NAMES: [&str; 6] = ["ab", "ac", "b", "bc", "c\"d", "\u{e9}b"];

/// A rule, and what the test knows of it without asking the code under test.
#[derive(Clone, Debug)]
struct Model {
    allows: bool,
    glob: Option<(&'static str, &'static [usize])>,
    user: Option<&'static str>,
    condition: Option<&'static str>,
}

impl Model {
    fn any() -> impl Strategy<Value = Self> {
        let globs: Vec<(_, &[usize])> = vec![
            ("*", &[0, 1, 2, 3, 4, 5]),
            ("a*", &[0, 1]),
            ("?b", &[0, 5]),
            ("*c*", &[1, 3, 4]),
            ("b", &[2]),
        ];
        let conditions = vec![
            "args.x == 1",
            "tool != 'ab'",
            "caller.user == 'bob'",
            "1 / (size(tool) - size(tool)) > 0",
        ];
        let some = |items| prop::option::weighted(0.4, select(items));
        (
            prop::bool::weighted(0.7),
            prop::option::of(select(globs)),
            some(vec!["alice", "bob"]),
            some(conditions),
        )
            .prop_map(|(allows, glob, user, condition)| Self {
                allows,
                glob,
                user,
                condition,
            })
    }

    fn rule(&self) -> Rule {
        let rule = if self.allows {
            Rule::allow()
        } else {
            Rule::deny()
        };
        let rule = self
            .glob
            .iter()
            .fold(rule, |rule, (glob, _)| rule.tools([glob]).unwrap());
        let rule = self
            .user
            .iter()
            .fold(rule, |rule, user| rule.users([user]).unwrap());
        self.condition
            .iter()
            .fold(rule, |rule, condition| rule.when(condition).unwrap())
    }

    fn counts_for(&self, tool: usize) -> bool {
        self.glob.is_none_or(|(_, matched)| matched.contains(&tool))
            && self.user != Some("bob")
            && match self.condition {
                None => true,
                Some("args.x == 1") => self.allows,
                Some("tool != 'ab'") => tool != 0,
                Some("caller.user == 'bob'") => false,
                Some(_failing) => !self.allows,
            }
    }
}

#[derive(Clone, Debug)]
struct Framing {
    bom: bool,
    ends: Vec<&'static str>,
    prefix: &'static str,
    pretty: bool,
    before: Vec<&'static str>,
    within: Option<&'static str>,
    unterminated: bool,
}

impl Framing {
    fn any() -> impl Strategy<Value = Self> {
        let ends = select(vec![
            vec!["\n"],
            vec!["\r"],
            vec!["\r\n"],
            vec!["\r\n", "\n"],
            vec!["\r", "\r\n"],
        ]);
        let before = vec![
            ": alive",
            "id: 0\nretry: 5\ndata:\n",
            "event: ping\ndata: text\n",
            "data: {\"jsonrpc\":\"2.0\",\"method\":\"notifications/message\",\"params\":{\"tools\":[{\"name\":\"b\"}]}}\n",
            "event: message\nx-field: 1",
        ];
        let within = prop::option::of(select(vec![": between", "id: 9"]));
        let prefix = select(vec!["data:", "data: "]);
        (
            any::<[bool; 3]>(),
            ends,
            prefix,
            prop::collection::vec(select(before), 0..4),
            within,
        )
            .prop_map(
                |([bom, pretty, unterminated], ends, prefix, before, within)| Self {
                    bom,
                    ends,
                    prefix,
                    pretty,
                    before,
                    within,
                    unterminated,
                },
            )
    }

    fn frame(&self, message: &Value) -> String {
        let json = if self.pretty {
            format!("{message:#}")
        } else {
            message.to_string()
        };
        let mut data: Vec<String> = json
            .lines()
            .map(|line| format!("{}{line}", self.prefix))
            .collect();
        data.splice(1..1, self.within.map(str::to_owned));
        let before = self.before.iter().flat_map(|lines| lines.split('\n'));
        let lines = before.chain(data.iter().map(String::as_str)).chain([""]);
        let stream: String = lines
            .zip(self.ends.iter().cycle())
            .flat_map(|(line, end)| [line, end])
            .collect();
        let stream = if self.unterminated {
            stream.trim_end()
        } else {
            &stream
        };
        format!("{}{stream}", if self.bom { "\u{feff}" } else { "" })
    }
}

/// A client's reading of a stream: its lines other than data, and the data of each event.
fn parse(stream: &str) -> (Vec<String>, Vec<Result<Value, String>>) {
    let stream = stream
        .trim_start_matches('\u{feff}')
        .replace("\r\n", "\n")
        .replace('\r', "\n");
    let data = |event: &str| {
        let data: Vec<&str> = event
            .lines()
            .filter_map(|line| line.strip_prefix("data:"))
            .collect();
        serde_json::from_str(&data.join("\n")).map_err(|_| data.join("\n"))
    };
    let others = stream
        .lines()
        .filter(|line| !line.starts_with("data:"))
        .map(str::to_owned);
    (others.collect(), stream.split("\n\n").map(data).collect())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 512, ..crate::base::test_support::seeded() })]

    #[test]
    fn a_tool_is_listed_exactly_when_a_rule_could_allow_it_however_the_stream_is_framed_or_split(
        models in prop::collection::vec(Model::any(), 1..5),
        tools in prop::collection::vec(0..NAMES.len(), 0..8),
        framing in Framing::any(),
        sizes in prop::collection::vec(prop_oneof![Just(1), 1..9_usize, 1..400_usize], 1..6),
        resumed: bool,
    ) {
        let page = |tools: &[usize]| {
            let tools: Vec<Value> = tools.iter().map(|&tool| json!({"name": NAMES[tool], "x": ["]", {}]})).collect();
            json!({"jsonrpc": "2.0", "id": 1, "result": {"tools": tools, "nextCursor": "c"}})
        };
        let any = |allows, tool| models.iter().any(|model| model.allows == allows && model.counts_for(tool));
        let visible: Vec<usize> = tools.iter().copied().filter(|&tool| any(true, tool) && !any(false, tool)).collect();

        let sent = framing.frame(&page(&tools));
        let mut bytes = sent.bytes();
        let chunks = sizes.iter().cycle().map(|&size| bytes.by_ref().take(size).collect::<Vec<u8>>());
        let chunks = chunks.take_while(|chunk| !chunk.is_empty()).collect();
        let rules = Rules::new(models.iter().map(Model::rule));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let through = |kind, chunks| runtime.block_on(async {
            let request = if resumed { resumption() } else { list_call() };
            text(respond(rules.clone(), request, kind, chunks).await).await
        });

        let got = through(SSE, chunks);
        prop_assert_eq!(parse(&got), parse(&framing.frame(&page(&visible))));
        prop_assert_eq!(&got, &through(SSE, vec![sent.clone().into()]));
        prop_assert!(visible != tools || got == sent);
        prop_assert_eq!(through(JSON, vec![page(&tools).to_string().into()]), page(&visible).to_string());
    }
}
