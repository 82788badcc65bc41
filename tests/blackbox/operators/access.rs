//! `explain --who`, a replay against the current file, the reload's audit event, and warnings about
//! rules.

use super::*;

const APPROVE: &str = "[[route.rule]]\nname = 'four-eyes'\neffect = 'approve'\ntools = ['deploy']\n\
                       approvers = { users = ['lead'] }\n";

/// Returns `keys` of each entry of `list`.
fn rows<const N: usize>(list: &Value, keys: [&str; N]) -> Value {
    let entries = list.as_array().unwrap().iter();
    entries.map(|entry| gist(entry, keys)).collect()
}

#[tokio::test]
async fn who_lists_people_seats_and_agents_and_marks_what_it_cannot_know() {
    let team = Team::start(RULES).await;
    team.run("seat mint robot --group ops").await;
    team.run("seat mint gone --group ops").await;
    team.run("seat revoke gone").await;
    let many: Vec<String> = (0..300).map(|number| format!("group-{number}")).collect();
    let many: Vec<&str> = many.iter().map(String::as_str).collect();
    let claims =
        json!({"preferred_username": "alice", "groups": ["ops"], "act": {"sub": "helper"}});
    let mut last = None;
    for token in [
        team.issuer.token_with("id-alice", AUDIENCE, claims),
        team.token("bob", &["ops"]),
        team.token("bob", &["dev"]),
        team.token("carol", &many),
        team.token("dave", &["ops"]),
    ] {
        last = Some(team.gateway.ping(&token).await);
    }
    team.line_of(&last.unwrap()).await;
    team.run("user block dave").await;
    let before = team.upstream.count();

    let who = async |flags: &str| {
        let report = team.json(&format!("explain --who {flags}")).await;
        report["routes"][0]["callers"].clone()
    };
    let open = who("--tool deploy").await;
    let expected = json!([
        ["alice", "person", null, "conditional"],
        ["alice", "agent", "helper", "unknown"],
        ["bob", "person", null, "denied"],
        ["carol", "person", null, "unknown"],
        ["dave", "person", null, "denied"],
        ["seat:ci", "seat", null, "denied"],
        ["seat:gone", "seat", null, "denied"],
        ["seat:robot", "seat", null, "conditional"],
    ]);
    assert_eq!(rows(&open, ["user", "kind", "actor", "verdict"]), expected);
    assert_eq!(open[4]["why"], "user-blocked");
    assert!(open[3]["why"].as_str().unwrap().contains("caller.groups"));

    let test = r#"--tool deploy --arguments {"env":"test"}"#;
    let first = gist(&who(test).await[0], ["verdict", "why"]);
    assert_eq!(first, json!(["allowed", "rule deployers"]));
    let prod = r#"explain --who --tool deploy --arguments {"env":"prod"}"#;
    let nobody = team.attempt(prod).await;
    assert!(nobody.status == Some(1) && nobody.stdout.contains("Denied to 8 of 8."));

    team.folder
        .write("new.toml", team.config("", &format!("{RULES}{APPROVE}")));
    let held = &who(&format!("-c new.toml {test}")).await[7];
    assert_eq!(held["verdict"], "approval");
    assert!(
        held["why"]
            .as_str()
            .unwrap()
            .contains("four-eyes needs approval")
    );
    let text = team.run("explain --who --tool search").await;
    assert!(
        text.contains("agent helper") && text.contains("only once they have called"),
        "{text}"
    );
    assert_eq!(team.upstream.count(), before);
}

#[tokio::test]
async fn replay_shows_only_what_the_draft_changes_and_counts_approvals() {
    let team = Team::start("").await;
    let alice = team.token("alice", &["ops"]);
    for (token, tool, arguments) in [
        (&team.ci, "deploy", json!({"env": "test"})),
        (&alice, "deploy", json!({"env": "test"})),
        (&alice, "deploy", json!({"env": "test"})),
        (&alice, "search", json!({"query": "a"})),
    ] {
        let reply = team.gateway.call(token, tool_call(tool, arguments)).await;
        team.line_of(&reply).await;
    }
    // These rules came after the calls. One reads an argument that the trail lacks.
    let current = format!(
        "{RULES}[[route.rule]]\neffect = 'deny'\ntools = ['search']\nwhen = 'args.query == \"b\"'\n"
    );
    team.reload("", &current).await;
    team.folder
        .write("new.toml", team.config("", &format!("{APPROVE}{current}")));
    let counts = |report: &Value| {
        gist(
            &report["calls"],
            ["unchanged", "lose", "approval", "unknown"],
        )
    };

    let report = team.json("check -c new.toml --replay audit.jsonl").await;
    assert_eq!(report["comparedWith"], "seatgate.toml");
    assert_eq!(counts(&report), json!([2, 0, 2, 0]));
    assert_eq!(
        rows(&report["approval"], ["user", "call", "why", "calls"]),
        json!([["alice", "deploy", "rule four-eyes", 2]])
    );
    let back = team
        .json("check --current new.toml --replay audit.jsonl")
        .await;
    assert_eq!(back["calls"]["gain"], 2);
    let alone = team.json("check --replay audit.jsonl").await;
    assert_eq!(alone["comparedWith"], Value::Null);
    assert_eq!(counts(&alone), json!([2, 1, 0, 1]));

    team.folder.write("seatgate.toml", "[[route");
    let repair = team.attempt("check -c new.toml --replay audit.jsonl").await;
    assert!(
        repair.stdout.contains("2 more would need approval"),
        "{repair:?}"
    );
    assert!(repair.stdout.contains("the recorded verdicts") && repair.stderr.contains("not valid"));
}

#[tokio::test]
async fn a_reload_that_changes_rules_leaves_an_audit_event_and_another_leaves_none() {
    let unnamed = "[[route.rule]]\neffect = 'deny'\ntools = ['drop']\n";
    let team = Team::start(&format!("{RULES}{unnamed}")).await;
    team.reload("# Moved.", &format!("{unnamed}{RULES}")).await;
    let changed = RULES.replace("\"ops\"", "\"dev\"");
    team.folder
        .write("lock.json", r#"{"version": 1, "tools": []}"#);
    let keys = "rules_mode = 'report'\ntools_lock = 'lock.json'\n";
    team.reload("", &format!("{keys}{changed}{APPROVE}")).await;
    let line = team.line("--event rules-change").await;
    assert_eq!(
        gist(
            &line,
            [
                "route",
                "added",
                "removed",
                "changed",
                "rules_mode",
                "tools_lock"
            ]
        ),
        json!([
            "/mcp",
            ["four-eyes"],
            ["#1"],
            ["deployers"],
            "report",
            "added"
        ])
    );
}

#[tokio::test]
async fn a_first_rule_that_only_reports_or_asks_for_approval_needs_an_allow_rule() {
    let team = Team::start("").await;
    team.folder.write("new.toml", team.config("", APPROVE));
    let said = team.run("check -c new.toml").await;
    assert!(said.contains("an approve rule allows nothing"), "{said}");

    let trial = format!("{APPROVE}mode = 'report'\n");
    team.folder.configure(&team.config("", &trial));
    let kept = team.gateway.event("kept the old configuration").await;
    assert!(kept.to_string().contains("to allow the rest"), "{kept}");
    let deploy = tool_call("deploy", json!({}));
    assert_eq!(team.gateway.call(&team.ci, &deploy).await.verdict(), SERVED);
    team.reload("", &format!("{trial}[[route.rule]]\neffect = 'allow'"))
        .await;
    assert_eq!(team.gateway.call(&team.ci, &deploy).await.verdict(), SERVED);
}

#[tokio::test]
async fn check_warns_of_a_method_that_no_rule_judges_and_of_a_group_that_sources_share() {
    let team = Team::start(RULES).await;
    let warnings = async |top: &str, rest: &str| {
        team.folder.write("new.toml", team.config(top, rest));
        let said = team.run("check -c new.toml").await;
        let lines = said.lines().filter(|line| line.contains("warning"));
        lines.map(str::to_owned).collect::<Vec<_>>()
    };
    let methods =
        "['roots/list', 'Sampling/*', 'tools/l*', 'tools/*', 'logging/setLevel', 'acme/x']";
    let deny = format!("{RULES}[[route.rule]]\neffect = 'deny'\nmethods = {methods}\n");
    let said = warnings("", &deny).await;
    assert_eq!(said.len(), 3, "{said:?}");
    for (warning, method) in said
        .iter()
        .zip(["roots/list", "sampling/createMessage", "tools/list"])
    {
        assert!(
            warning.contains(method) && warning.contains("no effect"),
            "{warning}"
        );
    }

    let gitlab = "[gitlab]\nallow_users = ['ada']\nuser_prefix = 'gl:'\n";
    let said = warnings(gitlab, RULES).await;
    assert!(
        said.len() == 1 && said[0].contains(r#"group "ops""#) && said[0].contains("gitlab"),
        "{said:?}"
    );
    let narrowed = format!("{RULES}sources = ['gitlab']\n");
    assert_eq!(warnings(gitlab, &narrowed).await, [""; 0]);
    team.run("seat mint robot --group ops").await;
    assert!(warnings("", RULES).await[0].contains("seats"));
}
