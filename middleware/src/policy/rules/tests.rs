use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::base::error::ConfigError;
use crate::identity::test_support::{identity, principal, rpc, tool_call, user, verdict};
use crate::layers::authorize::PolicyLayer;

const DENIED: &str = "denied-by-policy";
const MALFORMED: &str = "malformed-message";

fn layer<const N: usize>(rules: [Result<Rule, ConfigError>; N]) -> PolicyLayer {
    PolicyLayer::new(Rules::new(rules.map(Result::unwrap)))
}

fn read(uri: &str) -> String {
    rpc("resources/read", json!({"uri": uri}))
}

fn complete(reference: serde_json::Value) -> String {
    rpc(
        "completion/complete",
        json!({"ref": reference, "argument": {"name": "a", "value": ""}}),
    )
}

/// What a lone allow rule with `condition` makes of a call.
async fn under(condition: &str, caller: &Identity, arguments: &str) -> &'static str {
    verdict(
        &layer([Rule::allow().when(condition)]),
        caller,
        tool_call("search", arguments),
    )
    .await
}

#[tokio::test]
async fn a_call_needs_an_allow_rule_and_a_deny_rule_wins_in_any_spelling() {
    let rules = layer([
        Rule::deny().tools(["query_secret*"]),
        Rule::allow().tools(["query_*", "get_?"]),
    ]);
    for (tool, expected) in [
        ("query_notes", "served"),
        ("get_a", "served"),
        ("get_ab", DENIED),
        ("Query_notes", DENIED),
        ("query_secrets", DENIED),
        ("query_SECRETS", DENIED),
        ("query_\u{17f}ecrets", DENIED),
    ] {
        assert_eq!(
            verdict(&rules, &user("alice"), tool_call(tool, "{}")).await,
            expected,
            "{tool}"
        );
    }
}

#[tokio::test]
async fn a_deny_rule_holds_for_its_name_with_spaces_around_it() {
    let rules = layer([Rule::deny().tools(["drop"]), Rule::allow().tools(["*"])]);
    for (tool, expected) in [(" drop", DENIED), ("Drop ", DENIED), ("dr op", "served")] {
        assert_eq!(
            verdict(&rules, &user("alice"), tool_call(tool, "{}")).await,
            expected,
            "{tool:?}"
        );
    }
}

#[test]
fn an_empty_list_or_entry_is_an_error() {
    for users in [&[][..], &["alice", " "]] {
        assert!(Rule::deny().users(users).is_err(), "{users:?}");
    }
}

#[tokio::test]
async fn only_what_a_client_needs_to_connect_is_free_of_rules() {
    let rules = layer([Ok(Rule::deny())]);
    let alice = user("alice");
    for method in [
        "initialize",
        "server/discover",
        "ping",
        "tools/list",
        "notifications/cancelled",
    ] {
        assert_eq!(
            verdict(&rules, &alice, rpc(method, json!({}))).await,
            "served",
            "{method}"
        );
    }
    assert_eq!(
        verdict(
            &rules,
            &alice,
            r#"{"jsonrpc":"2.0","id":1,"result":{}}"#.into()
        )
        .await,
        "served"
    );
    for method in [
        "logging/setLevel",
        "tasks/list",
        "skills/list",
        "subscriptions/listen",
        "Ping",
    ] {
        assert_eq!(
            verdict(&rules, &alice, rpc(method, json!({}))).await,
            DENIED,
            "{method}"
        );
    }
}

#[tokio::test]
async fn allowing_methods_allows_no_tool_prompt_or_resource_but_denying_one_denies_them() {
    let rules = layer([Rule::allow().methods(["*"])]);
    let alice = user("alice");
    assert_eq!(
        verdict(&rules, &alice, rpc("tasks/get", json!({}))).await,
        "served"
    );
    assert_eq!(
        verdict(
            &rules,
            &alice,
            rpc("skills/get", json!({"uri": "skill://a"}))
        )
        .await,
        DENIED
    );
    assert_eq!(
        verdict(&rules, &alice, tool_call("any", "{}")).await,
        DENIED
    );
    assert_eq!(verdict(&rules, &alice, read("a://b")).await, DENIED);
    for method in ["Prompts/Get", "resources/read ", "TOOLS/LIST"] {
        assert_eq!(
            verdict(&rules, &alice, rpc(method, json!({}))).await,
            MALFORMED,
            "{method}"
        );
    }
    let rules = layer([
        Ok(Rule::allow()),
        Rule::deny().methods(["resources/subscribe"]),
    ]);
    assert_eq!(verdict(&rules, &alice, read("a://b")).await, "served");
    assert_eq!(
        verdict(
            &rules,
            &alice,
            rpc("resources/subscribe", json!({"uri": "a://b"}))
        )
        .await,
        DENIED
    );
}

#[tokio::test]
async fn all_that_a_rule_says_of_the_caller_must_hold() {
    let rule = || {
        Rule::allow()
            .users(["@alice", "bob"])?
            .groups(["dev", "ops"])
    };
    let member = |login, group: &str| principal(login).with_groups(vec![group.into()]);
    for (source, caller, expected) in [
        ("corp", member("alice", "ops"), "served"),
        ("seats", member("alice", "ops"), DENIED),
        ("corp", member("alice", "sales"), DENIED),
        ("corp", member("carol", "ops"), DENIED),
        ("corp", member("Alice", "Ops"), DENIED),
        ("corp", member("Alice", "Ops").ignoring_case(), "served"),
    ] {
        let rules = layer([rule().and_then(|rule| rule.sources([source]))]);
        assert_eq!(
            verdict(&rules, &identity(caller), tool_call("any", "{}")).await,
            expected
        );
    }
}

#[tokio::test]
async fn what_cannot_be_told_of_a_caller_denies_and_never_allows_in_calls_and_lists() {
    type Narrow = fn(Rule) -> Result<Rule, ConfigError>;
    let pat = || principal("Pat").with_groups(vec!["Guests".into()]);
    let groups = || pat().with_unknown_groups("cause", "fix");
    let cases: [(Narrow, _); 11] = [
        (|rule| rule.groups(["staff"]), groups()),
        (|rule| rule.when("!('staff' in caller.groups)"), groups()),
        (|rule| rule.when("!has(caller.groups)"), groups()),
        (
            |rule| rule.scopes(["write"]),
            pat().with_unknown_scopes("cause", "fix"),
        ),
        (
            |rule| rule.when("caller.client == 'app'"),
            pat().with_unknown_client("cause", "fix"),
        ),
        (
            |rule| rule.users(["eve"]),
            pat().with_unknown_login("cause", "fix"),
        ),
        (|rule| rule.users(["pat"]), pat()),
        (|rule| rule.groups(["guests"]), pat()),
        (|rule| rule.when("caller.user == 'pat'"), pat()),
        (|rule| rule.when("caller.id != 'pat'"), pat()),
        (|rule| rule.when("!('guests' in caller.groups)"), pat()),
    ];
    for (index, (narrow, caller)) in cases.into_iter().enumerate() {
        let caller = identity(caller);
        for rules in [
            vec![narrow(Rule::allow()).unwrap()],
            vec![Rule::allow(), narrow(Rule::deny()).unwrap()],
        ] {
            let rules = Rules::new(rules);
            assert!(!rules.lists(&caller, Target::Tool("any")), "{index}");
            assert_eq!(
                verdict(&PolicyLayer::new(rules), &caller, tool_call("any", "{}")).await,
                DENIED,
                "{index}"
            );
        }
    }
    for condition in [
        "'Guests' in caller.groups",
        "'staff' in caller.groups || caller.user == 'Pat'",
        "!has(caller.plane)",
    ] {
        assert_eq!(
            under(condition, &identity(groups()), "{}").await,
            "served",
            "{condition}"
        );
    }
}

#[tokio::test]
async fn a_challenge_comes_only_when_a_scope_alone_is_missing_and_a_login_could_help() {
    let rules = layer([
        Rule::allow()
            .scopes(["write"])
            .and_then(|rule| rule.when("args.ok")),
        Rule::deny().tools(["drop"]),
    ]);
    let oauth = identity(principal("alice").with_audiences(vec![]));
    let ok = r#"{"ok":true}"#;
    assert_eq!(
        verdict(&rules, &oauth, tool_call("put", ok)).await,
        "insufficient-scope"
    );
    assert_eq!(
        verdict(&rules, &oauth, tool_call("put", r#"{"ok":false}"#)).await,
        DENIED
    );
    assert_eq!(verdict(&rules, &oauth, tool_call("drop", ok)).await, DENIED);
    assert_eq!(
        verdict(&rules, &user("a-seat"), tool_call("put", ok)).await,
        DENIED
    );
}

#[tokio::test]
async fn conditions_see_arguments_caller_and_tool() {
    let alice = identity(
        principal("Alice")
            .with_groups(vec!["Dev".into()])
            .ignoring_case(),
    );
    let arguments = r#"{"owner":"alice","n":7,"x":1.0,"big":18446744073709551615,"no":null,
        "tags":[ "a" , "b\u0063",[1], 2 ],"filter":{"id":"7"},"unread":1e999}"#;
    for condition in [
        "args.owner == caller.user && caller.user == args['owner'] && caller['user'] != 'bob'",
        "caller.user in ['bob', 'ALICE'] && 'dev' in caller.groups && !('x' in caller.scopes)",
        "args.n < 7.5 && args.x == 1 && args.big > 1 && args.no == null",
        "args.tags[1] == 'bc' && args.tags.exists(tag, tag == 2) && size(args.tags) == 4",
        "args.filter.id.matches('^[0-9]+$') && matches(tool, 'sea') && tool.startsWith('s')",
        "!has(args.absent) && 'n' in args && args.?absent.orValue(1) == 1",
        "caller.source == 'corp' && has(caller.groups) && !has(caller.client) && caller.client == ''",
        "caller.id.lowerAscii() == 'alice' && type(args.owner) == string && optional.of(1).hasValue()",
    ] {
        assert_eq!(
            under(condition, &alice, arguments).await,
            "served",
            "{condition}"
        );
        assert_eq!(
            under(&format!("!({condition})"), &alice, arguments).await,
            DENIED,
            "{condition}"
        );
    }
    assert_eq!(
        under("args.owner == caller.user", &user("Alice"), arguments).await,
        DENIED
    );
    assert_eq!(
        under(
            "args.all(key, key != 'b') && size(args) == 1",
            &alice,
            r#"{"a":1}"#
        )
        .await,
        "served"
    );
}

#[tokio::test]
async fn a_condition_that_fails_never_admits() {
    let many = format!(r#"{{"n":[{}0]}}"#, "0,".repeat(10_000));
    let deep = format!(r#"{{"n":{}{}}}"#, "[".repeat(40), "]".repeat(40));
    for (condition, arguments) in [
        ("args.n > 1", "{}"),
        ("args.n > 1", r#"{"n":"2"}"#),
        ("args.n != 1", r#"{"n":1e999}"#),
        ("args.n != 'a'", r#"{"n":"a\u0000b"}"#),
        ("args.n", r#"{"n":1}"#),
        ("1 / args.n > 0", r#"{"n":0}"#),
        ("args.n.matches('a')", r#"{"n":1}"#),
        ("has(args.n)", &many),
        ("has(args.n)", &deep),
    ] {
        let deny = layer([
            Ok(Rule::allow()),
            Rule::deny().when(&format!("!({condition})")),
        ]);
        assert_eq!(
            under(condition, &user("alice"), arguments).await,
            DENIED,
            "{condition}"
        );
        assert_eq!(
            verdict(&deny, &user("alice"), tool_call("t", arguments)).await,
            DENIED,
            "{condition}"
        );
    }
}

#[tokio::test]
async fn a_value_that_a_backend_would_convert_cannot_dodge_a_deny_rule() {
    for (condition, harmless, disguised) in [
        ("args.a == true", "false", r#""true""#),
        ("args.a == true", "null", "1"),
        ("!(args.a != 5)", "6.5", r#""5""#),
        ("args.a == 'team'", r#""own""#, r#"["team"]"#),
        ("args.a == null", r#""text""#, r#"" null""#),
        ("args.a in [4, 5]", "6", r#""5""#),
        ("args.a in {5: true}", "6", r#""5""#),
        ("'5' in args.a", r#"["6"]"#, "[5]"),
        ("args.a.exists(id, id == 5)", "[6]", r#"["5"]"#),
        ("5 in args.a.filter(id, true)", "[6]", r#"["5"]"#),
        ("args.a == [{'id': 5}]", r#"[{"id":6}]"#, r#"[{"id":"5"}]"#),
        ("args.?a == optional.of(5)", "6", r#""5""#),
        ("args.a == caller.user", r#""bob""#, r#"["alice"]"#),
        ("caller.user in args.a", r#"["bob"]"#, r#"[["alice"]]"#),
        ("args.a in caller.groups", r#""x""#, "7"),
        ("has(args.a.owner)", "{}", r#""{\"owner\":1}""#),
        ("args.?a.?owner.hasValue()", "null", r#""{\"owner\":1}""#),
        ("args.?a.owner.hasValue()", "{}", r#""{\"owner\":1}""#),
        ("args.a[?0].hasValue()", "[]", r#""[1]""#),
        ("args.?a[0].hasValue()", "[]", r#""[1]""#),
        (
            "args.?b.?c.hasValue() || type(args.a) == string",
            "5",
            r#""5""#,
        ),
    ] {
        let rules = layer([Ok(Rule::allow()), Rule::deny().when(condition)]);
        for (value, expected) in [(harmless, "served"), (disguised, DENIED)] {
            let call = tool_call("t", &format!(r#"{{"a":{value}}}"#));
            assert_eq!(
                verdict(&rules, &user("alice"), call).await,
                expected,
                "{condition} on {value}"
            );
        }
    }
    assert_eq!(
        under("args.a in [1, 'auto']", &user("alice"), r#"{"a":"auto"}"#).await,
        "served"
    );
}

#[tokio::test]
async fn arguments_that_a_backend_could_read_otherwise_are_refused_if_a_condition_reads_any() {
    let condition = "!has(args.scope) && (!has(args.filter) || !has(args.filter.owner))";
    for arguments in [
        r#"{"a":1,"A":2}"#,
        r#"{"a":[{"b":1,"B":2}]}"#,
        r#"{"Scope":"team"}"#,
        r#"{"\u017fcope":"team"}"#,
        r#"{"scope\u0000":"team"}"#,
        r#"{"filter":{"OWNER":"bob"}}"#,
        r#"{"__proto__":{"scope":"team"}}"#,
    ] {
        assert_eq!(
            under(condition, &user("alice"), arguments).await,
            MALFORMED,
            "{arguments}"
        );
        assert_eq!(
            under("tool != ''", &user("alice"), arguments).await,
            "served",
            "{arguments}"
        );
    }
    assert_eq!(
        under(
            "args.all(key, key != 'scope')",
            &user("alice"),
            r#"{"SCOPE":1}"#
        )
        .await,
        MALFORMED
    );
    let nested = r#"{"filter":{"SCOPE":1}}"#;
    assert_eq!(
        under(
            "args.filter.all(key, key != 'scope')",
            &user("alice"),
            nested
        )
        .await,
        MALFORMED
    );
}

#[test]
fn a_mistake_in_a_condition_is_found_with_its_place() {
    for (condition, expected) in [
        ("args.a == ", "line 1, column 11"),
        (
            "args.a == 1 &&\n  arg.b == 2",
            "line 2, column 3: `arg` is unknown",
        ),
        ("args.a == alice", "column 11: `alice` is unknown"),
        ("caller.name == 'a'", "caller has no `name`"),
        ("tool.name == 'a'", "has no fields"),
        ("tool.startswith('a')", "no function `startswith`"),
        ("len(tool) > 1", "no function `len`"),
        ("tool.matches('(')", "column 14: bad regular expression"),
        ("[1].all(args, args > 0)", "`args` is taken"),
        ("caller.user", "must be true or false"),
        (" ", "write one"),
    ] {
        let error = Rule::allow().when(condition).unwrap_err().to_string();
        assert!(error.contains(expected), "{condition}: {error}");
    }
}

#[tokio::test]
async fn a_uri_cannot_leave_an_allowed_glob() {
    let rules = layer([Rule::allow().resources([
        "file:///pub/*",
        "doc://*.md",
        "https://h/*",
        "q://a?b=*",
    ])]);
    for uri in [
        "file:///pub/a%20b.txt",
        "file:///pub/.a/b..c?d#e",
        "doc://a/b.md",
        "q://a?b=1",
        "https://h/100%",
    ] {
        assert_eq!(
            verdict(&rules, &user("alice"), read(uri)).await,
            "served",
            "{uri}"
        );
    }
    for uri in [
        "file:///pub/../etc",
        "file:///pub/%2e%2E/etc",
        "file:///pub/..%2fetc",
        "file:///pub/%252e%252e%252fetc",
        "file:///pub/%25252525252e%25252525252e/etc",
        "file:///pub/..\\etc",
        "file:///pub/.\t./etc",
        "file:///pub/..;/etc",
        "file:///pub/.. /etc",
        "file:///pub/%c0%ae%c0%ae/etc",
        "file:///pub/%u002e%u002e/etc",
        "file:///pub%2fx",
        "doc://key?.md",
        "doc://key%23.md",
        "doc://key%00.md",
        "https://h%2f@other/",
        "q://aXb=1",
    ] {
        assert_eq!(
            verdict(&rules, &user("alice"), read(uri)).await,
            DENIED,
            "{uri}"
        );
    }
}

#[tokio::test]
async fn a_uri_cannot_dodge_a_denied_glob() {
    let rules = layer([
        Ok(Rule::allow()),
        Rule::deny().resources(["file:///secret/*", "https://h/key"]),
    ]);
    assert_eq!(
        verdict(&rules, &user("alice"), read("file:///secrets/a")).await,
        "served"
    );
    for uri in [
        "file:///pub/../secret/a",
        "file:///./secret/a",
        "file:///%73ecret%2Fa",
        "FILE:///Secret/a",
        "file:////secret//a",
        "file://localhost/secret/a",
        "file://elsewhere/secret/a",
        "file:///secret",
        " file:///secret\\a",
        "https://u@h.:443/key/?a#b",
    ] {
        assert_eq!(
            verdict(&rules, &user("alice"), read(uri)).await,
            DENIED,
            "{uri}"
        );
    }
}

#[tokio::test]
async fn completions_and_subscriptions_obey_the_rule_of_what_they_name() {
    let rules = layer([
        Rule::allow().prompts(["greet"]),
        Rule::allow().resources(["pub://*"]),
        Rule::deny().resources(["pub://hr/*"]),
    ]);
    let listen = |filter| rpc("subscriptions/listen", json!({"notifications": filter}));
    for (message, expected) in [
        (
            complete(json!({"type": "ref/prompt", "name": "greet"})),
            "served",
        ),
        (
            complete(json!({"type": "ref/prompt", "name": "other"})),
            DENIED,
        ),
        (
            complete(json!({"type": "ref/prompt", "name": "greet", "Name": "other"})),
            MALFORMED,
        ),
        (
            complete(json!({"type": "ref/tool", "name": "greet"})),
            MALFORMED,
        ),
        (
            complete(json!({"type": "ref/resource", "uri": "pub://docs/{name}{?v}"})),
            "served",
        ),
        (
            complete(json!({"type": "ref/resource", "uri": "pub://{path}"})),
            DENIED,
        ),
        (
            complete(json!({"type": "ref/resource", "uri": "{any}"})),
            DENIED,
        ),
        (
            rpc("resources/subscribe", json!({"uri": "pub://a"})),
            "served",
        ),
        (
            rpc("resources/subscribe", json!({"uri": "pub://hr/a"})),
            DENIED,
        ),
        (rpc("resources/subscribe", json!({})), DENIED),
        (
            rpc("resources/subscribe", json!({"uri": ["pub://a"]})),
            MALFORMED,
        ),
        (
            rpc("resources/subscribe", json!({"URI": "pub://hr/a"})),
            MALFORMED,
        ),
        (
            listen(json!({"resourceSubscriptions": ["pub://a", "pub://b"]})),
            "served",
        ),
        (
            listen(json!({"resourceSubscriptions": ["pub://a", "own://b"]})),
            DENIED,
        ),
        (
            listen(json!({"resourceSubscriptions": ["pub://a"], "resource_subscriptions": ["x"]})),
            MALFORMED,
        ),
        (
            listen(json!({"resourceSubscriptions": "own://b"})),
            MALFORMED,
        ),
        (
            listen(json!({"resourceSubscriptions": vec!["pub://a"; 257]})),
            MALFORMED,
        ),
    ] {
        assert_eq!(
            verdict(&rules, &user("alice"), message.clone()).await,
            expected,
            "{message}"
        );
    }
}

#[test]
fn a_template_is_listed_if_some_resource_that_it_names_is_allowed() {
    let rules = [
        Rule::allow().resources(["f://pub/*", "u://alice/*"]),
        Rule::deny().resources(["f://pub/hr/*"]),
    ];
    let rules = Rules::new(rules.map(Result::unwrap));
    for (template, listed) in [
        ("f://pub/{name}", true),
        ("f://{path}", true),
        ("u://{user}/profile", true),
        ("f://pub/hr/{name}", false),
        ("f://own/{name}", false),
    ] {
        assert_eq!(
            rules.lists(&user("alice"), Target::Template(template)),
            listed,
            "{template}"
        );
    }
}

proptest! {
    #![proptest_config(crate::base::test_support::seeded())]

    #[test]
    fn an_allowed_uri_resolves_inside_the_glob_and_a_resolved_secret_is_denied(
        path in r"(\.|\.\.|/|%2e|%2F|%252e|\\|\t|\?|#|a|pub/|secret/|%73ecret/){0,7}",
    ) {
        let uri = format!("file:///pub/{path}");
        let decoded = percent_encoding::percent_decode_str(&uri).decode_utf8_lossy().into_owned();
        let resolved = [&uri, &decoded].map(|text| url::Url::parse(text).unwrap().path().to_owned());
        let lists = |rules: Vec<Rule>| Rules::new(rules).lists(&user("alice"), Target::Resource(&uri));
        if lists(vec![Rule::allow().resources(["file:///pub/*"]).unwrap()]) {
            prop_assert!(resolved.iter().all(|path| path.starts_with("/pub/")));
        }
        if lists(vec![Rule::allow(), Rule::deny().resources(["file:///pub/secret/*"]).unwrap()]) {
            prop_assert!(resolved.iter().all(|path| !path.starts_with("/pub/secret/")));
        }
    }

    #[test]
    fn no_condition_makes_compiling_panic(condition in r#"(args|caller|tool|user|\.|\?|\[|\]|\(|\)|\{|\}|'é'|,|:|==| in |has|all|matches|1|\n){1,9}"#) {
        if let Err(error) = Rule::allow().when(&condition) {
            prop_assert_eq!(error.setting(), "when");
        }
    }
}
