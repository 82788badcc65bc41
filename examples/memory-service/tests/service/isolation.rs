//! Random tool calls by three tenants. Every text carries a marker, and no reply may show one that the
//! rules keep from its caller.

use std::collections::HashSet;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::memory;
use crate::program::{Http, command};

const SEATS: [&str; 3] = ["alice", "bob", "carol"];
const SCOPES: [&str; 4] = [
    "CAN_READ_INBOX_OF",
    "CAN_READ_MEMORIES_OF",
    "CAN_READ_SESSIONS_OF",
    "CAN_REPLY_TO",
];

/// A memory has no recipient.
struct Text {
    marker: String,
    author: usize,
    recipient: Option<usize>,
    id: Value,
}

async fn play(script: Vec<(usize, u8, usize, usize)>) {
    let folder = tempfile::tempdir().unwrap();
    let service = Http::start(folder.path(), &mut command(folder.path())).await;
    let mut texts = Vec::<Text>::new();
    let mut grants = HashSet::new();
    let mut shown = 0;
    for (me, action, other, pick) in script {
        let marker = format!("<{}>", texts.len());
        let to = SEATS[other];
        let scope = SCOPES[pick % 4];
        let side = ["inbox", "outbox", "all"][pick % 3];
        let sharing = ["team", "legacy", "private"][pick % 3];
        let id = texts
            .get(pick % texts.len().max(1))
            .and_then(|text| text.id.as_str())
            .unwrap_or("none");
        let (tool, arguments) = match action {
            0 => ("add_memory", memory(&format!("note {marker}"))),
            1 => (
                "add_message",
                json!({"to": to, "subject": marker, "body": marker}),
            ),
            2 => ("grant_permission", json!({"to": to, "scope": scope})),
            3 => ("revoke_permission", json!({"to": to, "scope": scope})),
            4 => (
                "query_raw_memories",
                json!({"query": "note OR *", "memorySharing": sharing}),
            ),
            5 => (
                "list_messages",
                json!({"to": to, "box": side, "includeArchived": true}),
            ),
            6 => ("list_messages", json!({"fromIdentity": to, "box": side})),
            _ => ("get_message", json!({"messageId": id})),
        };
        let outcome = service.call(SEATS[me], tool, arguments).await;
        let reply = format!("{outcome:?}");
        for text in texts.iter().filter(|text| reply.contains(&text.marker)) {
            let is_open = |owner| owner == me || grants.contains(&(me, SCOPES[0], owner));
            assert!(
                text.author == me || text.recipient.is_some_and(is_open),
                "{} got {reply}",
                SEATS[me]
            );
            shown += 1;
        }
        match (action, (action < 4).then(|| outcome.unwrap())) {
            (0 | 1, Some(sent)) => {
                let recipient = (action == 1).then_some(other);
                texts.push(Text {
                    marker,
                    author: me,
                    recipient,
                    id: sent["messageId"].clone(),
                });
            }
            (2, _) => drop(grants.insert((other, scope, me))),
            (3, _) => drop(grants.remove(&(other, scope, me))),
            _ => {}
        }
    }
    assert!(shown > 0, "the script read nothing");
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 6,
        max_shrink_iters: 50,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_reply_shows_what_the_rules_keep_from_its_caller(
        script in prop::collection::vec((0..3usize, 0..8u8, 0..3usize, 0..120usize), 150),
    ) {
        tokio::runtime::Runtime::new().unwrap().block_on(play(script));
    }
}
