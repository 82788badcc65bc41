use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::call::{arguments_of, without_custom_meta};
use super::record::{Details, Ledger};
use super::stage::{LARGEST_CALL, MOST_REQUESTS};
use super::{ApprovalOutcome, Approvals};
use crate::identity::Identity;
use crate::identity::actor::Actor;
use crate::identity::owner::SeatOwner;
use crate::identity::test_support::{identity, principal, rpc, tool_call, user, verdict};
use crate::layers::authorize::PolicyLayer;
use crate::mcp::limits::Limits;
use crate::mcp::message::Message;
use crate::policy::approvers::Approvers;
use crate::policy::rules::{Rule, Rules};
use crate::store::RecordStore;
use crate::store::tests::MemoryBackend;

const WAITS: &str = "approval-required";
const DENIED: &str = "denied-by-policy";
const SERVED: &str = "served";
const PATH: &str = r#"{"path":"/srv/secret-plan"}"#;

/// One process's view of a store that others may share.
struct Replica {
    approvals: Approvals,
    layer: PolicyLayer,
}

impl Replica {
    /// Everything is allowed, and `delete` needs each of `approvers`.
    fn new(backend: &MemoryBackend, approvers: &[Approvers]) -> Self {
        let store = RecordStore::new(backend.table());
        let approvals = Approvals::new(&store.secret(&[7; 32], None).unwrap());
        let layer = PolicyLayer::new(rules(approvers)).approvals("/mcp", approvals.clone());
        Self { approvals, layer }
    }

    async fn delete(&self, caller: &Identity, arguments: &str) -> &'static str {
        verdict(&self.layer, caller, tool_call("delete", arguments)).await
    }

    /// Makes a call that has to wait, and returns the id of the only request.
    async fn ask(&self, caller: &Identity) -> String {
        assert_eq!(self.delete(caller, PATH).await, WAITS);
        let waiting = self.approvals.list().await.unwrap();
        assert_eq!(waiting.len(), 1);
        waiting[0].id.clone()
    }

    /// Returns whether the decision of `person` was stored.
    async fn decide(&self, id: &str, person: &Identity, allows: bool) -> bool {
        let outcome = self.approvals.decide(id, person, allows).await.unwrap();
        matches!(outcome, ApprovalOutcome::Decided(_))
    }
}

fn rules(approvers: &[Approvers]) -> Rules {
    let mut rules = vec![Rule::allow()];
    for approvers in approvers {
        rules.push(Rule::approve(approvers.clone()).tools(["delete"]).unwrap());
    }
    Rules::new(rules)
}

fn leads() -> Approvers {
    Approvers::named([""; 0], ["leads"]).unwrap()
}

fn lead(name: &str) -> Identity {
    identity(principal(name).with_groups(vec!["leads".to_owned()]))
}

fn agent_of(person: &Identity, name: &str) -> Identity {
    let actor = Actor::new(name, None).unwrap();
    identity(person.principal().clone().with_actor(actor))
}

fn seat(owner: Option<&str>) -> Identity {
    let seat = principal("nightly").with_seat("local", 1);
    identity(match owner {
        Some(owner) => seat.with_owner(SeatOwner::new(owner, Vec::new())),
        None => seat,
    })
}

fn canonical(arguments: &str) -> String {
    let message = Message::parse(tool_call("t", arguments), &Limits::default());
    arguments_of(&message.unwrap()).arguments
}

#[tokio::test]
async fn without_a_store_a_call_that_needs_approval_never_runs() {
    let layer = PolicyLayer::new(rules(&[leads()]));
    for (tool, expected) in [("delete", WAITS), (" DELETE", WAITS), ("read", SERVED)] {
        let call = tool_call(tool, "{}");
        assert_eq!(verdict(&layer, &user("alice"), call).await, expected);
    }
}

#[tokio::test]
async fn an_approve_rule_allows_nothing_and_holds_only_tool_calls() {
    let everything = || Rule::approve(leads());
    let alone = PolicyLayer::new(Rules::new([everything()]));
    let alice = user("alice");
    assert_eq!(verdict(&alone, &alice, tool_call("a", "{}")).await, DENIED);

    let layer = PolicyLayer::new(Rules::new([
        Rule::allow(),
        everything().when("args.size > 5").unwrap(),
        Rule::deny().tools(["drop"]).unwrap(),
    ]));
    for (message, expected) in [
        (tool_call("a", r#"{"size":5}"#), SERVED),
        (tool_call("a", r#"{"size":6}"#), WAITS),
        (tool_call("a", "{}"), WAITS),
        (tool_call("drop", r#"{"size":6}"#), DENIED),
        (rpc("prompts/get", json!({"name": "a"})), SERVED),
    ] {
        let found = verdict(&layer, &alice, message.clone()).await;
        assert_eq!(found, expected, "{message}");
    }
}

#[tokio::test(start_paused = true)]
async fn racing_calls_share_one_request_and_use_its_approval_once() {
    let backend = MemoryBackend::default();
    let replicas = [(); 2].map(|()| Replica::new(&backend, &[leads()]));
    let alice = user("alice");
    let race = || join_all((0..50).map(|number| replicas[number % 2].delete(&alice, PATH)));
    assert_eq!(race().await, [WAITS; 50]);

    let id = replicas[0].ask(&alice).await;
    assert!(replicas[1].decide(&id, &lead("lea"), true).await);
    let mut verdicts = race().await;
    verdicts.retain(|verdict| *verdict != WAITS);
    assert_eq!(verdicts, [SERVED]);
    assert_ne!(replicas[0].ask(&alice).await, id);
    let arguments = replicas[0].approvals.arguments(&id).await.unwrap();
    assert!(arguments.is_none());
}

#[tokio::test(start_paused = true)]
async fn an_approval_is_for_one_caller_agent_route_tool_and_arguments() {
    let backend = MemoryBackend::default();
    let replica = Replica::new(&backend, &[leads()]);
    let agent = agent_of(&user("alice"), "ci");
    let id = replica.ask(&agent).await;
    assert!(replica.decide(&id, &lead("lea"), true).await);

    let bobs = agent_of(&user("bob"), "ci");
    for other in [user("alice"), agent_of(&user("alice"), "cd"), bobs] {
        assert_eq!(replica.delete(&other, PATH).await, WAITS);
    }
    let arguments: Value = serde_json::from_str(PATH).unwrap();
    let with_more = json!({"name": "delete", "arguments": arguments, "inputResponses": {}});
    for message in [
        tool_call("Delete", PATH),
        tool_call("delete", r#"{"path":"/srv/secret-plan "}"#),
        tool_call("delete", r#"{"path":"/srv/secret-plan","force":true}"#),
        rpc("tools/call", with_more),
    ] {
        assert_eq!(verdict(&replica.layer, &agent, message).await, WAITS);
    }
    let elsewhere = replica.layer.clone();
    let elsewhere = elsewhere.approvals("/other", replica.approvals.clone());
    let call = tool_call("delete", PATH);
    assert_eq!(verdict(&elsewhere, &agent, call).await, WAITS);
    let stricter = Replica::new(&backend, &[Approvers::named(["ada"], [""; 0]).unwrap()]);
    assert_eq!(stricter.delete(&agent, PATH).await, WAITS);

    // None of those has used the approval up, and `_meta` may differ.
    let repeated = json!({"_meta": {"progressToken": 2}, "arguments": arguments, "name": "delete"});
    let repeated = rpc("tools/call", repeated);
    assert_eq!(verdict(&replica.layer, &agent, repeated).await, SERVED);
}

#[tokio::test(start_paused = true)]
async fn neither_the_caller_nor_an_owner_nor_an_agent_is_a_named_approver() {
    for caller in [
        lead("alice"),
        agent_of(&lead("alice"), "ci"),
        seat(Some("alice")),
    ] {
        let replica = Replica::new(&MemoryBackend::default(), &[leads()]);
        let id = replica.ask(&caller).await;
        let leas_agent = agent_of(&lead("lea"), "ci");
        for person in [lead("alice"), lead("ALICE"), user("bob"), leas_agent] {
            for allows in [true, false] {
                assert!(!replica.decide(&id, &person, allows).await, "{person:?}");
            }
        }
        let for_bob = replica.approvals.list_for(&user("bob")).await.unwrap();
        assert!(for_bob.is_empty());
        assert_eq!(replica.delete(&caller, PATH).await, WAITS);
    }
}

#[tokio::test(start_paused = true)]
async fn what_is_not_known_of_a_person_makes_them_no_approver() {
    let replica = Replica::new(&MemoryBackend::default(), &[leads()]);
    let id = replica.ask(&seat(Some("alice"))).await;
    let nameless = lead("4711").principal().clone();
    for person in [
        nameless.with_unknown_login("no claim", "add it"),
        principal("lea").with_unknown_groups("no claim", "add it"),
    ] {
        assert!(!replica.decide(&id, &identity(person), true).await);
    }
}

#[tokio::test(start_paused = true)]
async fn self_is_exactly_the_person_and_denies_a_seat_without_an_owner() {
    let replica = Replica::new(&MemoryBackend::default(), &[Approvers::own_person()]);
    assert_eq!(replica.delete(&seat(None), PATH).await, DENIED);
    for caller in [agent_of(&user("alice"), "ci"), seat(Some("alice"))] {
        let id = replica.ask(&caller).await;
        assert!(!replica.decide(&id, &lead("lea"), true).await);
        assert!(!replica.decide(&id, &caller, true).await);
        assert!(replica.decide(&id, &user("alice"), true).await);
        assert_eq!(replica.delete(&caller, PATH).await, SERVED);
    }
}

#[tokio::test(start_paused = true)]
async fn every_rule_that_applies_must_be_satisfied() {
    let both = [leads(), Approvers::own_person()];
    let replica = Replica::new(&MemoryBackend::default(), &both);
    let id = replica.ask(&lead("alice")).await;
    assert!(replica.decide(&id, &lead("alice"), true).await);
    assert_eq!(replica.delete(&lead("alice"), PATH).await, WAITS);
    assert!(replica.decide(&id, &lead("lea"), true).await);
    assert_eq!(replica.delete(&lead("alice"), PATH).await, SERVED);
}

#[tokio::test(start_paused = true)]
async fn an_approval_and_a_denial_both_end_with_the_ttl() {
    let replica = Replica::new(&MemoryBackend::default(), &[leads()]);
    let alice = user("alice");
    let id = replica.ask(&alice).await;
    assert!(replica.decide(&id, &lead("lea"), true).await);
    tokio::time::advance(Duration::from_secs(15 * 60)).await;
    assert!(!replica.decide(&id, &lead("lea"), false).await);

    let id = replica.ask(&alice).await;
    assert!(replica.decide(&id, &lead("lea"), true).await);
    assert!(replica.decide(&id, &lead("max"), false).await);
    assert!(!replica.decide(&id, &lead("lea"), true).await);
    assert_eq!(replica.delete(&alice, PATH).await, DENIED);
    tokio::time::advance(Duration::from_secs(15 * 60)).await;
    assert_ne!(replica.ask(&alice).await, id);
}

#[tokio::test(start_paused = true)]
async fn a_user_and_their_agents_have_a_bounded_share_and_nothing_is_stored_in_the_clear() {
    let backend = MemoryBackend::default();
    let replica = Replica::new(&backend, &[leads()]);
    let large = json!({"text": "x".repeat(LARGEST_CALL)}).to_string();
    assert_eq!(replica.delete(&user("alice"), &large).await, DENIED);
    let flood = (0..60).map(async |number| {
        let agent = agent_of(&user("alice"), &format!("agent-{number}"));
        replica.delete(&agent, PATH).await
    });
    let mut verdicts = join_all(flood).await;
    verdicts.retain(|verdict| *verdict != DENIED);
    assert_eq!(verdicts, [WAITS; MOST_REQUESTS]);
    assert_eq!(replica.delete(&user("bob"), PATH).await, WAITS);

    let stored = format!("{:?}", backend.snapshot());
    assert!(stored.contains("approval-request:"));
    assert!(!stored.contains("secret-plan") && !stored.contains("agent-"));
}

#[tokio::test(start_paused = true)]
async fn a_store_that_is_down_or_has_lost_a_use_lets_no_call_through() {
    let backend = MemoryBackend::default();
    let replica = Replica::new(&backend, &[leads()]);
    let alice = user("alice");
    let id = replica.ask(&alice).await;
    assert!(replica.decide(&id, &lead("lea"), true).await);
    let before_use = backend.snapshot();
    backend.set_down(true);
    assert_eq!(replica.delete(&alice, PATH).await, "store-unavailable");
    let read = tool_call("read", "{}");
    assert_eq!(verdict(&replica.layer, &alice, read).await, SERVED);

    backend.set_down(false);
    assert_eq!(replica.delete(&alice, PATH).await, SERVED);
    backend.roll_back(&before_use);
    assert_eq!(replica.delete(&alice, PATH).await, "store-unavailable");
}

#[tokio::test(start_paused = true)]
async fn the_first_format_still_opens_and_matches_its_calls() {
    #[derive(serde::Deserialize)]
    #[serde(rename_all = "kebab-case")]
    struct Fixture {
        approval_list: BTreeMap<String, Ledger>,
        approval_request: BTreeMap<String, Details>,
    }
    let fixture: Fixture = serde_json::from_str(include_str!("fixtures/format-1.json")).unwrap();
    let replica = Replica::new(&MemoryBackend::default(), &[leads()]);
    let approvals = &replica.approvals;
    for (key, ledger) in &fixture.approval_list {
        assert!(approvals.ledgers.insert(key, ledger).await.unwrap());
    }
    for (id, details) in &fixture.approval_request {
        assert!(approvals.details.insert(id, details).await.unwrap());
    }
    let waiting = approvals.list().await.unwrap();
    assert_eq!(waiting.len(), 1);
    assert!(replica.decide(&waiting[0].id, &lead("lea"), true).await);
    for (number, expected) in [(1, SERVED), (2, SERVED), (3, SERVED), (4, DENIED)] {
        let arguments = json!({"id": number}).to_string();
        assert_eq!(replica.delete(&user("alice"), &arguments).await, expected);
    }
}

#[test]
fn calls_are_equal_only_if_no_backend_could_tell_them_apart() {
    let spaced = r#"{ "b" : [ 1.0 , {"y":null,"x":"\u0041\/"} ] , "\u0061" : 1e999 }"#;
    assert_eq!(
        canonical(spaced),
        r#"{"a":1e999,"b":[1.0,{"x":"A/","y":null}]}"#
    );
    assert_eq!(canonical("null"), "{}");
    for [one, other] in [
        [r#"{"a":9007199254740993}"#, r#"{"a":9007199254740992}"#],
        [r#"{"a":"\ud800"}"#, r#"{"a":"\ud801"}"#],
        [r#"{"a":[1,2]}"#, r#"{"a":[2,1]}"#],
        [r#"{"a":"1"}"#, r#"{"a":1}"#],
        [
            r#"{"a":{"to_id":1,"toID":2}}"#,
            r#"{"a":{"toID":2,"to_id":1}}"#,
        ],
    ] {
        assert_ne!(canonical(one), canonical(other));
    }
}

#[test]
fn only_the_keys_that_mcp_reserves_stay_in_meta() {
    let trimmed = |meta: &str| {
        let text = tool_call("t", &format!(r#"{{"_meta":{{"a":1}}}},"_meta":{meta}"#));
        without_custom_meta(&Message::parse(text, &Limits::default()).unwrap())
    };
    let reserved = r#"{"progress\u0054oken":1e999,"io.modelcontextprotocol/logLevel":"info"}"#;
    for meta in [reserved, "{}", "null"] {
        assert_eq!(trimmed(meta), None);
    }
    let mixed = reserved.replacen('{', r#"{ "force" : true, "Baggage": "", "#, 1);
    for (meta, expected) in [(mixed.as_str(), reserved), (r#"{"a/b":[]}"#, "{}")] {
        let rest = format!(r#"{{"_meta":{{"a":1}}}},"_meta":{expected}"#);
        assert_eq!(trimmed(meta), Some(tool_call("t", &rest)));
    }
}

fn values() -> impl Strategy<Value = Value> {
    let leaves = prop_oneof![
        any::<i64>().prop_map(Value::from),
        any::<Option<bool>>().prop_map(Value::from),
        "(.|[\"\\\\\n\u{0}{}\\[\\],:]){0,6}".prop_map(Value::from),
    ];
    leaves.prop_recursive(3, 24, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::btree_map("[a-c\"]{0,2}", inner, 0..4).prop_map(|it| json!(it)),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_approver_reads_what_the_tool_gets(value in values()) {
        let arguments = json!({"value": value});
        let shown = canonical(&format!("{arguments:#}"));
        prop_assert_eq!(&serde_json::from_str::<Value>(&shown).unwrap(), &arguments);
        prop_assert_eq!(canonical(&arguments.to_string()), shown);
    }
}
