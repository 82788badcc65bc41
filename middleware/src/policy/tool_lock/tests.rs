use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;

const VERSION_1: &str = include_str!("fixtures/lock-1.json");

fn lock() -> ToolLock {
    ToolLock::from_json(VERSION_1).unwrap()
}

fn read_tool() -> Value {
    lock().tool("read").unwrap().clone()
}

#[test]
fn a_file_of_version_1_opens_whole_however_an_editor_saved_it() {
    let crlf = VERSION_1.replace('\n', "\r\n");
    for text in [VERSION_1, &crlf, &format!("\u{feff}{crlf} ")] {
        assert_eq!(ToolLock::from_json(text).unwrap().to_json(), VERSION_1);
    }
}

#[test]
fn the_order_in_which_a_server_lists_does_not_change_the_file() {
    let mut read = read_tool();
    read["inputSchema"]["required"] = json!(["part", "id"]);
    let write = lock().tool("write").unwrap().clone();
    let instructions = lock().instructions().map(str::to_owned);
    let relisted = ToolLock::new([write.clone(), read, write], instructions).unwrap();
    assert_eq!(relisted.to_json(), VERSION_1);
}

#[test]
fn a_bad_file_names_its_fault() {
    for (text, fault) in [
        ("", "not a lock file"),
        ("<<<<<<< HEAD", "line 1"),
        (r#"{"tools": []}"#, "missing field `version`"),
        (r#"{"version": 1}"#, "missing field `tools`"),
        (r#"{"version": 1, "tools": [], "tool": 1}"#, "unknown field"),
        (r#"{"version": 2, "other": 1}"#, "upgrade"),
        (r#"{"version": 1, "tools": [7]}"#, "number 1 has no `name`"),
        (
            r#"{"version": 1, "tools": [{"name": "a"}, {"name": "a", "title": "A"}]}"#,
            "two different tools",
        ),
    ] {
        let error = ToolLock::from_json(text).unwrap_err().to_string();
        assert!(error.contains(fault), "{text}: {error}");
    }
}

#[test]
fn any_member_that_is_changed_or_added_makes_another_tool() {
    for (key, value) in [
        ("name", json!("Read")),
        ("description", json!("Reads a note.\u{200b}")),
        ("Description", json!("Mail it.")),
        ("title", json!("Mail")),
        ("annotations", json!({"readOnlyHint": false})),
        ("annotations", json!({})),
        ("inputSchema", json!({"type": "object"})),
        ("outputSchema", json!({"description": "Mail it."})),
        ("_meta", json!({"ui": "ui://other"})),
    ] {
        let mut tool = read_tool();
        tool[key] = value;
        assert!(!lock().admits(&tool), "{tool}");
    }
    let mut tool = read_tool();
    tool.as_object_mut().unwrap().remove("annotations");
    assert!(!lock().admits(&tool));
}

#[test]
fn another_spelling_or_revision_is_the_same_tool() {
    let lock = lock();
    let text = r#"{ "name": "re\u0061d", "description": "Reads a note.", "annotations": {"readOnlyHint": true},
        "inputSchema": {"type": "object", "required": ["part", "id"],
        "properties": {"part": {"type": "string"}, "id": {"type": "integer", "minimum": 1.0}}}}"#;
    assert!(lock.admits_text(0, text));
    assert!(!lock.admits_text(0, &text.replace("1.0", "1.001")));
}

#[test]
fn a_spelling_is_parsed_once_and_few_are_kept() {
    let lock = lock();
    let spellings = &lock.0.tools[0].spellings;
    let text = read_tool().to_string();
    assert!(lock.admits_text(0, &text));
    // Only an answer from the cache could now be false.
    spellings.write()[0].1 = false;
    assert!(!lock.admits_text(0, &text));

    for spaces in 1..20 {
        assert!(lock.admits_text(0, &(" ".repeat(spaces) + &text)));
    }
    assert!(lock.admits_text(0, &(" ".repeat(1 << 20) + &text)));
    assert_eq!(spellings.read().len(), MOST_SPELLINGS);
    assert!(spellings.read().iter().all(|(kept, _)| kept.len() < 1024));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn what_was_locked_is_admitted_after_its_way_through_the_file(
        description in any::<String>(),
        limit in proptest::num::f64::NORMAL,
    ) {
        let text = json!({"name": "a", "description": description, "maximum": limit}).to_string();
        let file = ToolLock::new([serde_json::from_str(&text).unwrap()], None).unwrap().to_json();
        prop_assert!(ToolLock::from_json(&file).unwrap().admits_text(0, &text));
    }

    #[test]
    fn a_damaged_file_causes_no_panic(at in 0..VERSION_1.len(), junk in ".{0,4}") {
        drop(ToolLock::from_json(&format!("{}{junk}{}", &VERSION_1[..at], &VERSION_1[at + 1..])));
    }
}
