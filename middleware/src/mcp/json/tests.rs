use proptest::prelude::*;
use serde_json::Value;

use super::*;

fn any_json() -> impl Strategy<Value = Value> {
    let text = || "[a-c\"\\\\{}\\[\\]:, \\n\u{e9}\u{1f600}]{0,20}";
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        (-1000..1000).prop_map(|n| Value::from(f64::from(n) / 8.0)),
        text().prop_map(Value::from),
    ];
    leaf.prop_recursive(4, 48, 12, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::btree_map(text(), inner, 0..12)
                .prop_map(|map| Value::Object(map.into_iter().collect())),
        ]
    })
}

fn all_keys(value: &Value, keys: &mut Vec<String>) {
    match value {
        Value::Array(items) => {
            for item in items {
                all_keys(item, keys);
            }
        }
        Value::Object(map) => {
            for (key, item) in map {
                keys.push(key.clone());
                all_keys(item, keys);
            }
        }
        _ => {}
    }
}

proptest! {
    #![proptest_config(crate::base::test_support::seeded())]

    #[test]
    fn reads_what_serde_json_wrote(value in any_json(), pretty: bool) {
        let text = if pretty { format!("{value:#}") } else { value.to_string() };
        prop_assert_eq!(validate(&text, 16, 0), Ok(()));

        let read: serde_json::Map<String, Value> =
            members(&text).map(|(key, item)| (key.decoded().into(), serde_json::from_str(item).unwrap())).collect();
        prop_assert_eq!(read, value.as_object().cloned().unwrap_or_default());

        let outline = outline(&text, 16, 0).unwrap();
        let written = |(key, item): (Key<'_>, &str)| (key.0.to_owned(), item.to_owned());
        for object in members(&text).map(|(_, item)| item).chain([&*text]) {
            prop_assert!(outline.members(object).map(written).eq(members(object).map(written)));
        }

        let mut keys = Vec::new();
        all_keys(&value, &mut keys);
        let seen: Vec<_> = events(&text).filter_map(|event| match event {
            Event::Key(key, _) => Some(key.decoded()),
            _ => None,
        }).collect();
        prop_assert_eq!(seen, keys);
    }

    #[test]
    fn agrees_with_serde_json_on_damaged_text(value in any_json(), at: prop::sample::Index, patch in "[-+.eE0-9\"\\\\u{}\\[\\]:, \\x00\\x0c]{0,2}") {
        let mut chars: Vec<char> = value.to_string().chars().collect();
        let at = at.index(chars.len());
        chars.splice(at..=at, patch.chars());
        let text: String = chars.into_iter().collect();
        let theirs = serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok();
        match validate(&text, 16, 0) {
            Err(Invalid::RepeatedKey(_)) => {}
            ours => prop_assert_eq!(ours.is_ok(), theirs, "{}", text),
        }
        // Walking text that was refused must not panic either.
        members(&text).count();
        events(&text).count();
    }

    #[test]
    fn finds_a_repeated_key_among_any_number(count in 1..40_usize, twin: prop::sample::Index) {
        let keys: String = (0..count).map(|n| format!(r#""k{n}":0,"#)).collect();
        let twin = twin.index(count);
        for (spelling, caseless, refused) in [("k", 0, true), ("\\u006b", 0, true), ("K", 0, false), ("K", 1, true), ("\u{212a}", 1, true)] {
            let text = format!(r#"{{{keys}"{spelling}{twin}":1}}"#);
            let expected = if refused { Err(Invalid::RepeatedKey(keys.len() + 1)) } else { Ok(()) };
            prop_assert_eq!(validate(&text, 1, caseless), expected);
        }
    }
}

#[test]
fn any_number_or_string_of_the_grammar_passes() {
    for text in [
        "1e999",
        "-0",
        "123456789012345678901234567890.0E-999",
        r#""\ud800""#,
        r#""\u0000""#,
        r#"{"\udc00":1}"#,
    ] {
        assert_eq!(validate(text, 1, 1), Ok(()), "{text}");
    }
}

#[test]
fn extensions_of_the_grammar_are_refused() {
    for text in [
        "",
        "NaN",
        "01",
        "1.",
        "+1",
        "[1,]",
        "{\"a\":1,}",
        "{a:1}",
        "'a'",
        "{} {}",
        "{}//",
        "\u{feff}{}",
        "\"\n\"",
    ] {
        assert!(
            matches!(validate(text, 4, 0), Err(Invalid::Syntax(_))),
            "{text}"
        );
    }
}

#[test]
fn the_depth_limit_is_exact_and_the_largest_fits_the_stack() {
    let deepest = crate::mcp::limits::DEEPEST;
    let nested = |levels| format!("{}0{}", r#"{"a":"#.repeat(levels), "}".repeat(levels));
    assert_eq!(validate(&nested(deepest), deepest, 0), Ok(()));
    assert_eq!(
        validate(&nested(deepest + 1), deepest, 0),
        Err(Invalid::TooDeep(deepest))
    );
}
