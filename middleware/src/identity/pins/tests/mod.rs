use std::path::PathBuf;

use futures_util::future::join_all;
use rusqlite::Connection;
use tempfile::TempDir;

use super::claim::MOST_ALIASES;
use super::*;
use crate::graph::Graph;
use crate::identity::names::mapped;

const SSO: &str = "https://sso.example";
const TAKEN: Result<String, Refusal> = Err(Refusal::IdentityCollision);
/// Every release has to open these, so they never change.
const FILE_1: &str = include_str!("fixtures/file-1.sql");
const GRAPH_1: &str = include_str!("fixtures/graph-1.sql");
const GRAPH_WITHOUT_USER_PINS: &str = include_str!("../../../graph/tests/version-1.sql");

fn restored(sql: &str) -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("store.sqlite");
    Connection::open(&path)
        .unwrap()
        .execute_batch(&format!("PRAGMA foreign_keys = OFF; {sql}"))
        .unwrap();
    (folder, path)
}

fn claim<'a>(subject: &'a str, name: &'a str) -> PinRequest<'a> {
    PinRequest {
        issuer: SSO,
        subject,
        name,
        shared_names: false,
    }
}

async fn enter(pins: &UserPins, claim: PinRequest<'_>) -> Result<String, Refusal> {
    Ok(pins.settle(claim, |_| false).await?.name.clone().unwrap())
}

#[tokio::test]
async fn format_1_opens_whole_in_a_file_and_in_a_graph() {
    let (_file, file) = restored(FILE_1);
    let (_graph, graph) = restored(&[GRAPH_WITHOUT_USER_PINS, GRAPH_1].concat());
    for pins in [
        UserPins::open(file).unwrap(),
        UserPins::in_graph(&Graph::open(graph).unwrap()),
    ] {
        assert_eq!(
            enter(&pins, claim("id-carol", "caroline")).await.unwrap(),
            "Carol"
        );
        assert_eq!(enter(&pins, claim("other", "carol")).await, TAKEN);
        let eve = pins
            .settle(claim("id-eve", "eva"), |known| known.knows("eve"))
            .await
            .unwrap();
        assert_eq!(
            *eve,
            Record {
                name: None,
                aliases: vec!["eve".into(), "eva".into()]
            }
        );
    }
}

#[test]
fn a_newer_or_foreign_file_is_refused_and_left_alone() {
    let newer = format!("{FILE_1} UPDATE SeatgateUserPins SET value = '2' WHERE key = 'format'");
    for (sql, cause) in [
        (&*newer, "upgrade"),
        (GRAPH_WITHOUT_USER_PINS, "not a file of user pins"),
    ] {
        let (_folder, path) = restored(sql);
        let before = std::fs::read(&path).unwrap();
        assert!(
            UserPins::open(&path)
                .unwrap_err()
                .to_string()
                .contains(cause)
        );
        assert_eq!(std::fs::read(&path).unwrap(), before);
    }
}

#[tokio::test]
async fn the_pins_on_a_graphs_nodes_stay_in_force_in_any_store() {
    let id = mapped("pat@example.test");
    let pat = format!("INSERT INTO SeatgatePins VALUES ('@{id}', '{SSO}', 'id-pat');");
    for is_apart in [false, true] {
        let (folder, path) = restored(&[GRAPH_WITHOUT_USER_PINS, &pat].concat());
        let graph = Graph::open(path).unwrap();
        let apart = || {
            UserPins::open(folder.path().join("pins.sqlite"))
                .unwrap()
                .honouring(&graph)
        };
        let pins = if is_apart {
            apart()
        } else {
            UserPins::in_graph(&graph)
        };
        for name in ["alice", "ALICE", "pat@example.test"] {
            assert_eq!(enter(&pins, claim("stranger", name)).await, TAKEN, "{name}");
        }
        assert_eq!(
            enter(&pins, claim("id-alice", "alicia")).await.unwrap(),
            "alice"
        );
        assert_eq!(
            enter(&pins, claim("id-pat", "p@example.test"))
                .await
                .unwrap(),
            id
        );
        assert_eq!(
            enter(&pins, claim("id-pat", "pat@example.test"))
                .await
                .unwrap(),
            "pat@example.test"
        );
        assert_eq!(pins.unpin("@bob").await, Ok(1));
        assert_eq!(enter(&pins, claim("heir", "bob")).await.unwrap(), "bob");
    }
}

#[tokio::test]
async fn of_processes_that_race_for_a_name_one_wins() {
    let (_folder, path) = restored("");
    let all: Vec<_> = (0..8)
        .map(|index| (UserPins::open(&path).unwrap(), index.to_string()))
        .collect();
    let verdicts = join_all(
        all.iter()
            .map(|(pins, subject)| enter(pins, claim(subject, "alice"))),
    )
    .await;
    assert_eq!(verdicts.iter().filter(|verdict| verdict.is_ok()).count(), 1);
    assert_eq!(
        verdicts.iter().filter(|verdict| **verdict == TAKEN).count(),
        7
    );

    let verdicts = join_all(
        all.iter()
            .map(|(pins, name)| enter(pins, claim("restless", name))),
    )
    .await;
    assert!(
        verdicts
            .iter()
            .all(|verdict| verdict.is_ok() && *verdict == verdicts[0]),
        "{verdicts:?}"
    );
}

#[tokio::test]
async fn a_failing_store_admits_nobody_new_and_a_known_caller_does_not_need_it() {
    let (_folder, path) = restored("");
    let pins = UserPins::open(&path).unwrap();
    enter(&pins, claim("1", "alice")).await.unwrap();
    std::fs::write(&path, "x".repeat(8192)).unwrap();
    while pins.cache.follower.failure().is_none() {
        pins.cache.follower.catch_up().await;
    }
    assert_eq!(enter(&pins, claim("1", "alice")).await.unwrap(), "alice");
    assert_eq!(
        enter(&pins, claim("2", "bob")).await,
        Err(Refusal::StoreUnavailable)
    );
}

#[tokio::test]
async fn shared_names_give_a_name_one_subject_at_each_issuer_in_one_spelling() {
    let (_folder, path) = restored("");
    let pins = UserPins::open(path).unwrap();
    let at = |issuer, subject, name| PinRequest {
        issuer,
        subject,
        name,
        shared_names: true,
    };
    for caller in [at("a", "1", "zoë"), at("b", "7", "zoë")] {
        assert_eq!(enter(&pins, caller).await.unwrap(), "zoë");
    }
    for caller in [at("b", "1", "zoë"), at("c", "1", "ZOË"), claim("1", "zoë")] {
        assert_eq!(enter(&pins, caller).await, TAKEN);
    }
}

#[tokio::test]
async fn no_number_of_renames_shakes_off_an_earlier_name() {
    let (_folder, path) = restored("");
    let pins = UserPins::open(path).unwrap();
    for index in 0..=MOST_ALIASES {
        assert_eq!(
            enter(&pins, claim("1", &format!("name-{index}")))
                .await
                .unwrap(),
            "name-0"
        );
    }
    assert_eq!(
        enter(&pins, claim("1", "one-more")).await,
        Err(Refusal::UnusableIdentity)
    );
    assert_eq!(enter(&pins, claim("1", "name-1")).await.unwrap(), "name-0");
}

#[tokio::test]
async fn a_name_that_an_operator_moves_an_account_from_stays_reserved() {
    let (_folder, path) = restored(FILE_1);
    let pins = UserPins::open(path).unwrap();
    let mut accounts = pins.accounts().await.unwrap();
    accounts[0].name = Some("corp.carol".into());
    assert_eq!(pins.pin(&accounts).await, Ok(0));
    assert_eq!(
        enter(&pins, claim("id-carol", "corp.carol")).await.unwrap(),
        "corp.carol"
    );
    assert_eq!(enter(&pins, claim("other", "Carol")).await, TAKEN);
    assert_eq!(pins.accounts().await.unwrap()[0].reserved, ["Carol"]);

    accounts[1].name = accounts[0].name.clone();
    let error = pins.pin(&accounts).await.unwrap_err();
    assert_eq!(error.kind(), crate::store::ErrorKind::InvalidInput);
}
