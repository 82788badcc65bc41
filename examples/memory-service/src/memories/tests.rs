use std::time::Instant;

use axum::Router;
use axum::body::Body;
use axum::http::Request;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rusqlite::StatementStatus;
use seatgate::graph::{BindLayer, Draft, Graph, MailQuery};
use seatgate::{AuthenticateLayer, Identity, Principal, Token, Verdict, Verifier};
use tower::ServiceExt;

use super::*;

struct NameIsToken;

impl Verifier for NameIsToken {
    fn kind(&self) -> &'static str {
        "test"
    }

    async fn verify(&self, token: &Token) -> Verdict {
        Verdict::Valid(Principal::new("test", token.expose(), token.expose()))
    }
}

/// Even a test gets a tenant only from a request.
async fn tenant(graph: &Graph, name: &str) -> Tenant {
    let app = Router::new()
        .fallback(async |identity: Identity| axum::Extension(identity))
        .layer(BindLayer::new(graph).auto_provision(["test"]))
        .layer(AuthenticateLayer::new(NameIsToken).unwrap());
    let request = Request::builder()
        .header("authorization", format!("Bearer {name}"))
        .body(Body::empty());
    app.oneshot(request.unwrap())
        .await
        .unwrap()
        .extensions_mut()
        .remove::<Identity>()
        .unwrap()
        .into()
}

fn scene() -> (Connection, Tenant, Tenant, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let graph = Graph::open(folder.path().join("graph")).unwrap();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let [alice, bob] = ["alice", "bob"].map(|name| runtime.block_on(tenant(&graph, name)));
    let db = connect(&folder.path().join("memories")).unwrap();
    db.execute_batch("BEGIN").unwrap();
    (db, alice, bob, folder)
}

fn memory(text: &str) -> AddMemory {
    serde_json::from_value(json!({"prompt": text, "thought": "", "response": ""})).unwrap()
}

fn query(text: &str) -> QueryMemories {
    QueryMemories {
        query: text.into(),
        ..QueryMemories::default()
    }
}

#[test]
fn other_tenants_memories_change_neither_the_ranking_nor_the_work() {
    let (db, alice, bob, _folder) = scene();
    for text in ["deploy the merger", "deploying", "a deploy", "lunch"] {
        insert(&db, &alice, &memory(text)).unwrap();
    }
    let observe = || {
        let found = search(&db, &alice, &query("Merger deploy")).unwrap();
        (
            found,
            db.prepare_cached(SEARCH)
                .unwrap()
                .reset_status(StatementStatus::VmStep),
        )
    };
    observe();
    let before = observe();
    let prompts: Vec<_> = before.0.iter().map(|memory| &memory["prompt"]).collect();
    assert_eq!(prompts, ["deploy the merger", "a deploy", "deploying"]);
    for _ in 0..500 {
        insert(&db, &bob, &memory("the merger")).unwrap();
    }
    // A range that SQLite checked itself, and not inside the index, would cost steps for each of
    // Bob's.
    assert_eq!(observe(), before);
}

#[test]
fn search_syntax_is_text() {
    let (db, alice, _, _folder) = scene();
    insert(&db, &alice, &memory("cats or dogs")).unwrap();
    let count = |text: &str| search(&db, &alice, &query(text)).unwrap().len();
    assert_eq!(
        [
            "OR",
            "\"cats",
            "cats NOT dogs",
            "(dogs",
            "dogs\0",
            "title:cats"
        ]
        .map(count),
        [1; 6]
    );
    assert_eq!(["ca*", "NEAR(a b)", "*", "\"", ""].map(count), [0; 5]);

    let config = ProptestConfig {
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..Default::default()
    };
    proptest!(config, |(text in "([\"'*^:(){}+\\- \\x00]|AND|NEAR|\\PC){0,30}")| {
        prop_assert!(search(&db, &alice, &query(&text)).is_ok());
    });
}

#[test]
fn punctuation_parts_words_and_accents_do_not() {
    let (db, alice, _, _folder) = scene();
    insert(&db, &alice, &memory("pears and apples, naïve")).unwrap();
    for text in ["apples,pears", "plums/pears", "naïve", "nai\u{308}ve"] {
        assert_eq!(
            search(&db, &alice, &query(text)).unwrap().len(),
            1,
            "{text}"
        );
    }
    let chain = (0..=MOST_WORDS)
        .map(|number| number.to_string())
        .collect::<Vec<_>>()
        .join("-");
    assert!(
        search(&db, &alice, &query(&chain))
            .unwrap_err()
            .to_string()
            .contains("32 words")
    );
}

#[test]
fn a_file_of_a_newer_release_is_refused() {
    let (db, _, _, folder) = scene();
    db.execute_batch("PRAGMA user_version = 2; COMMIT").unwrap();
    let error = Memories::open(&folder.path().join("memories"))
        .err()
        .unwrap();
    assert!(format!("{error:#}").contains("newer release"));
}

/// One tenant's 200 messages and 200 memories lie evenly among those of 50 others, with the same
/// words.
#[tokio::test]
#[ignore = "a benchmark: see examples/memory-service/README.md"]
async fn time_beside_other_tenants() {
    let mut worlds = Vec::new();
    for rows in [10_000, 100_000] {
        let folder = tempfile::tempdir().unwrap();
        let graph = Graph::open(folder.path().join("graph")).unwrap();
        let memories = Memories::open(&folder.path().join("memories")).unwrap();
        let mut tenants = Vec::new();
        for name in 0..51 {
            tenants.push(tenant(&graph, &format!("user{name}")).await);
        }
        let me = tenants.remove(25);
        for row in 0..rows {
            let other = &tenants[row % tenants.len()];
            for owner in [Some(other), (row % (rows / 200) == 0).then_some(&me)]
                .into_iter()
                .flatten()
            {
                let text = format!("deploy of build {} failed at step {}", row % 97, row % 7);
                graph
                    .send(other, Draft::new(owner.node_id().unwrap(), "deploy", &text))
                    .await
                    .unwrap();
                memories.add(owner, memory(&text)).await.unwrap();
            }
        }
        worlds.push((rows, graph, memories, me, [Vec::new(), Vec::new()], folder));
    }
    // In turns, so that a busy machine slows both alike.
    for _ in 0..201 {
        for (_, graph, memories, me, [lists, searches], _) in &mut worlds {
            let start = Instant::now();
            assert_eq!(
                graph
                    .messages(me, MailQuery::default())
                    .await
                    .unwrap()
                    .items
                    .len(),
                50
            );
            lists.push(start.elapsed());
            let start = Instant::now();
            assert_eq!(
                memories
                    .search(me, query("deploy failed"))
                    .await
                    .unwrap()
                    .len(),
                10
            );
            searches.push(start.elapsed());
        }
    }
    for (rows, _, _, _, times, _) in worlds {
        let [list, search] = times.map(|mut times| *times.select_nth_unstable(100).1);
        println!("beside {rows:>6} rows of others: list {list:.2?}, search {search:.2?} (medians)");
    }
}
