use super::SEATS;
use crate::support::*;

const ROUTE: &str = "[[route]]\npath = \"/mcp\"\nupstream = \"http://127.0.0.1:1/mcp\"\n";

#[tokio::test]
async fn a_mistake_is_named_with_its_line() {
    let allow = "[[route.rule]]\neffect = \"allow\"\n[[route.rule]]\neffect = \"allow\"\n";
    let deny = "[[route.rule]]\neffect = \"deny\"\n";
    let approve = "[[route.rule]]\neffect = \"approve\"\n";
    let by_self = format!("{approve}approvers = \"self\"\n");
    // The mistake is on each case's last line.
    for (settings, expected) in [
        (
            format!("{allow}when = 'args.a == caller.name'"),
            "column 17: caller has no `name`",
        ),
        (format!("{allow}mode = 'report'"), "only a deny or approve"),
        (approve.to_owned(), "must say who approves"),
        (format!("{deny}approvers = 'self'"), "only an approve rule"),
        (format!("{approve}approvers = {{}}"), "names nobody"),
        (format!("{approve}approvers = 'ada'"), "or a table such as"),
        (
            format!("{approve}approvers = {{ group = ['a'] }}"),
            "or a table such as",
        ),
        (
            format!("{approve}approvers = {{ users = ['*'] }}"),
            "whole names",
        ),
        (format!("{by_self}prompts = ['a']"), "only tool calls"),
        (
            format!("{by_self}[approvals]\nttl = '8d'"),
            "between 1s and 7d",
        ),
        (
            "[approvals]\nwebhook_url_file = 'short'".into(),
            "not a URL",
        ),
        (format!("{allow}tools = []"), "`tools` is empty"),
        (format!("{allow}tool = [\"a\"]"), "unknown field `tool`"),
        (
            format!("{allow}methods = [\"tools/call\"]"),
            "allowed by what it names",
        ),
        (format!("{allow}scopes = [\"a b\"]"), "is not a scope"),
        (format!("{deny}methods = [\"tools/list\"]"), "never block"),
        (format!("{deny}users = [\"*\"]"), "takes no glob"),
        (
            format!("{deny}sources = [\"seat-token\"]"),
            "choose among [\"seats\"]",
        ),
        (
            "[[route.limit]]\nper = \"1m\"\nrequests = 0".into(),
            "at least 1 request",
        ),
        (
            "[[route.limit]]\nrequests = 1\nper = \"0s\"".into(),
            "the period",
        ),
        ("assertion_audience = \"a\"".into(), "add assertion = true"),
        ("[assertion]".into(), "add assertion = true"),
        (
            "assertion = true\n[assertion]\nlifetime = \"2h\"".into(),
            "between 10s and 1h",
        ),
        (
            "assertion = true\n[assertion]\noverlap_secret_file = \"short\"".into(),
            "needs 32",
        ),
        ("[audit]\npath = \".\"".into(), "must name a file"),
    ] {
        let folder = Folder::with_config(&format!("{SEATS}{ROUTE}{settings}"));
        folder.write("short", "hunter2");
        let place = format!(
            "seatgate.toml:{}: ",
            folder.read("seatgate.toml").lines().count()
        );
        let output = folder.run(&["check"]).await;
        assert_eq!(output.status, Some(2), "{settings}: {output:?}");
        assert!(
            output.stderr.contains(&place) && output.stderr.contains(expected),
            "{settings}: {output:?}"
        );
    }
}

#[tokio::test]
async fn the_memory_core_example_is_valid_and_checking_it_writes_no_trail() {
    let folder = Folder::new();
    folder.write(
        "seatgate.toml",
        include_str!("../../../examples/memory-core/seatgate.toml"),
    );
    let output = folder.run(&["check"]).await;
    assert_eq!(output.status, Some(0), "{output:?}");
    assert!(!folder.path("audit.jsonl").exists());
}
