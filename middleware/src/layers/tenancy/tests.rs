use std::convert::Infallible;
use std::time::Duration;

use http::{Request, Response};
use proptest::prelude::*;
use serde_json::{Value, json};
use tower::{Layer, ServiceExt, service_fn};

use super::TenancyLayer;
use super::arguments::Arguments;
use super::memory_core::{TOOLS, ToolRule};
use crate::base::body::Body;
use crate::base::test_support::seeded;
use crate::identity::names::Profile;
use crate::identity::test_support::{post, text, tool_call, user, verdict};
use crate::mcp::json::Edits;
use crate::mcp::limits::Limits;
use crate::mcp::message::Message;

fn parse(text: impl Into<bytes::Bytes>) -> Message {
    Message::parse(text, &Limits::default()).unwrap()
}

fn session_of(user: &str, id: &str) -> String {
    let message = parse(tool_call(
        "add_memory",
        &json!({"sessionId": id}).to_string(),
    ));
    let mut arguments = Arguments::new(&message, user, b"transport");
    arguments.own_session(true).unwrap();
    let sent: Value =
        serde_json::from_slice(&arguments.finish().unwrap_or(message.as_bytes().into())).unwrap();
    sent["params"]["arguments"]["sessionId"]
        .as_str()
        .unwrap()
        .to_owned()
}

#[tokio::test]
async fn mounted_alone_it_hands_on_the_new_message_under_the_tools_real_name() {
    let service = service_fn(async |request: Request<Body>| {
        let message = request.extensions().get::<Message>().unwrap().clone();
        assert_eq!(
            (message.name(), message.tool()),
            (Some("x__query_summaries"), Some("query_summaries"))
        );
        assert_eq!(
            request.headers()["content-length"],
            message.as_bytes().len().to_string()
        );
        assert_eq!(message.arguments(), Some(r#"{"memorySharing":"private"}"#));
        Ok::<_, Infallible>(Response::new(request.into_body()))
    });
    let layer = TenancyLayer::new(Profile::MemoryCore);
    let reply = layer
        .layer(service)
        .oneshot(post(&user("ada"), tool_call("x__query_summaries", "{}")))
        .await;
    assert_eq!(
        text(reply.unwrap()).await,
        tool_call("x__query_summaries", r#"{"memorySharing":"private"}"#)
    );

    assert_ne!(
        verdict(&layer, &user("ada"), tool_call("get_node", "{}")).await,
        "served"
    );
    assert_eq!(
        verdict(&layer, &user("a@b"), tool_call("add_memory", "{}")).await,
        "misconfigured"
    );
}

#[tokio::test(start_paused = true)]
async fn a_body_at_the_limit_takes_an_argument_and_counts_against_the_budget_while_it_is_held() {
    let call = tool_call("query_summaries", &format!("{{{:4000}}}", ""));
    let limits = Limits::default().body(call.len()).unwrap().buffered(0);
    let layer = TenancyLayer::new(Profile::MemoryCore).limits(limits);
    let stalls = service_fn(async |request: Request<Body>| {
        tokio::time::sleep(Duration::from_secs(2)).await;
        drop(request);
        Ok::<_, Infallible>(Response::new(Body::default()))
    });
    let ada = user("ada");
    let (first, second) = tokio::join!(
        layer.layer(stalls).oneshot(post(&ada, call.clone())),
        async {
            tokio::time::sleep(Duration::from_secs(1)).await;
            verdict(&layer, &ada, call.clone()).await
        }
    );
    assert_eq!(
        (first.unwrap().headers().get("x-seatgate-reason"), second),
        (None, "overloaded")
    );
    assert_eq!(verdict(&layer, &ada, call).await, "served");
}

#[test]
fn the_form_of_a_stored_session_id_is_frozen() {
    assert_eq!(session_of("ada.l-1_x", "notes"), "@ada.l-1_x:notes");
    assert_eq!(session_of("a:b@c", ""), "@a%3Ab%40c:transport");
}

#[test]
fn the_docs_give_every_tool_its_verdict() {
    let page = std::fs::read_to_string(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../docs/memory-core.md"
    ))
    .unwrap();
    for (tool, verdict) in TOOLS {
        let heading = match verdict {
            ToolRule::Pass(_) => "Passed",
            ToolRule::Confine(..) => "Confined",
            ToolRule::Refuse(_) => "Refused",
        };
        let section = page
            .split("\n### ")
            .find(|section| section.starts_with(heading))
            .unwrap();
        let mut first_cells = section.lines().filter_map(|row| row.split('|').nth(1));
        assert!(
            first_cells.any(|cell| cell.contains(&format!("`{tool}`"))),
            "{tool} is not under {heading}"
        );
    }
}

#[test]
fn the_docs_list_exactly_the_arguments_that_each_tool_may_have() {
    let page = include_str!("../../../../docs/memory-core.md");
    let section = page.split("\n## Arguments\n").nth(1).unwrap();
    for (tool, verdict) in TOOLS {
        let (ToolRule::Pass(known) | ToolRule::Confine(known, _)) = verdict else {
            continue;
        };
        let row = section
            .lines()
            .find(|row| {
                row.split('|')
                    .nth(1)
                    .is_some_and(|cell| cell.contains(&format!("`{tool}`")))
            })
            .unwrap_or_else(|| panic!("{tool} has no row"));
        let cell = row.split('|').nth(2).unwrap();
        let listed: Vec<&str> = cell.split('`').skip(1).step_by(2).collect();
        assert_eq!(listed, known, "{tool}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn an_edit_adds_what_was_asked_and_keeps_every_other_byte(
        space in "[ \t\r\n]{0,2}",
        key in prop::sample::select(vec!["arguments", r"\u0061rguments"]),
        shape in 0..4,
        first in any::<bool>(),
        number in prop::sample::select(vec!["1.10", "-0", "1E2", "123456789012345678901234567890"]),
        (old, added, prefix) in (any::<String>(), any::<String>(), any::<String>()),
    ) {
        let old = json!(old);
        let value = match shape {
            0 => None,
            1 => Some("null".to_owned()),
            2 => Some(format!("{{{space}}}")),
            _ => Some(format!(r#"{{{space}"n":{number},"x":{{"arguments":null}},"old"{space}:{space}{old}}}"#)),
        };
        let mut members = vec![r#""_meta":{"arguments":{}},"name":"t""#.to_owned()];
        if let Some(value) = value {
            members.insert(usize::from(!first), format!(r#""{key}"{space}:{space}{value}{space}"#));
        }
        let params = members.join(",");
        let sent = format!(r#"{space}{{"params":{{{space}{params}}},"jsonrpc":"2.0","id":{number},"method":"tools/call"}}"#);
        let message = parse(sent.clone());
        let mut expected: Value = serde_json::from_str(&sent).unwrap();

        let mut edits = Edits::new(message.text());
        prop_assert_eq!(Arguments::new(&message, "alice", b"").finish(), None);
        if let Some((_, string)) = crate::mcp::json::members(message.arguments().unwrap_or_default()).last() {
            edits.prefix_string(string, &prefix);
            expected["params"]["arguments"]["old"] = format!("{prefix}{}", old.as_str().unwrap()).into();
        }
        let mut members = Vec::new();
        for name in ["a", "b"] {
            members.push((name.to_owned(), json!(added).to_string()));
            expected["params"]["arguments"][name] = added.clone().into();
        }
        edits.add_members(message.params().unwrap(), &["arguments"], &members);
        let new = parse(edits.apply().unwrap());

        prop_assert_eq!(serde_json::from_slice::<Value>(new.as_bytes()).unwrap(), expected);
        let kept = if shape == 1 { sent.replacen("null", "", 1) } else { sent };
        let mut rest = new.as_bytes().iter();
        prop_assert!(kept.bytes().all(|byte| rest.any(|new| *new == byte)));
    }

    #[test]
    fn two_users_never_name_one_session_and_an_id_that_was_returned_names_it_again(
        users in ["[a:%3A\"]{1,4}", "[a:%3A\"]{1,4}"],
        id in "[@a:%3A\"\\\\é]{0,8}",
    ) {
        prop_assume!(users[0] != users[1]);
        let own = session_of(&users[0], &id);
        prop_assert_eq!(&session_of(&users[0], &own), &own);
        prop_assert_ne!(&session_of(&users[1], &id), &own);
        prop_assert_ne!(&session_of(&users[1], &own), &own);
    }
}
