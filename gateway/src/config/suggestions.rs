//! Turns the parser's list of allowed keys into the one that the author probably meant.

use schemars::generate::SchemaSettings;
use serde_json::Value;

use super::Config;

/// Keys of a client's `mcpServers` file, with one key of the table where people write them, and ours.
const FOREIGN: [(&[&str], &str, &str); 9] = [
    (
        &["args"],
        "upstream",
        r#"put the arguments into `command`, after the program: command = ["npx", "-y", "some-server"]"#,
    ),
    (
        &["args", "command"],
        "pass_env",
        "the program and its arguments are `command`, in [[route]] above this table",
    ),
    (
        &["env", "environment"],
        "upstream",
        "set variables in `env` under [route.process], and secret ones in `secret_files` there",
    ),
    (
        &["url", "serverUrl", "httpUrl"],
        "upstream",
        "the server's URL is `upstream`",
    ),
    (
        &["headers"],
        "upstream",
        "give each header a [[route.upstream_header]], and a bearer token in `upstream_bearer_file`",
    ),
    (&["name"], "upstream", "a route's name is its `title`"),
    (
        &["type"],
        "upstream",
        r#"`command` or `upstream` says what kind the server is, and an SSE server needs transport = "sse""#,
    ),
    (
        &["cwd"],
        "upstream",
        "the working folder is `dir` under [route.process]",
    ),
    (
        &["mcpServers", "mcp_servers", "servers"],
        "route",
        "each server is a [[route]], and `seatgate import FILE` writes them from a client's JSON file",
    ),
];

/// Returns a better form of the parser's `message` about an unknown key or word, if there is one.
pub(super) fn improve(message: &str) -> Option<String> {
    let (start, list) = message.rsplit_once("`, expected ")?;
    let allowed: Vec<&str> = list.split('`').skip(1).step_by(2).collect();
    if let Some(word) = start.strip_prefix("unknown variant `") {
        return Some(format!(
            "{message}; did you mean `{}`?",
            nearest(word, &allowed)?.1
        ));
    }
    let key = start.strip_prefix("unknown field `")?;
    Some(format!("{start}`: {}", advice(key, &allowed)?))
}

fn advice(key: &str, allowed: &[&str]) -> Option<String> {
    for (foreign, neighbour, advice) in FOREIGN {
        if foreign.contains(&key) && allowed.contains(&neighbour) {
            return Some(advice.to_owned());
        }
    }
    let nearest = nearest(key, allowed);
    let is_typo = nearest.is_some_and(|(distance, _)| distance <= 1);
    let is_in_configuration =
        !tables_with(|keys| allowed.iter().all(|it| keys.contains_key(*it))).is_empty();
    if !is_typo && is_in_configuration {
        let tables = tables_with(|keys| keys.contains_key(key));
        if tables.iter().any(String::is_empty) {
            return Some("this key belongs above the first table".to_owned());
        }
        if !tables.is_empty() {
            let here = nearest.map(|(_, key)| format!("; or did you mean `{key}`?"));
            let here = here.unwrap_or_default();
            return Some(format!(
                "this key belongs under {}{here}",
                tables.join(" or ")
            ));
        }
    }
    for suffix in ["_file", "_env"] {
        if allowed.contains(&format!("{key}{suffix}").as_str()) {
            return Some(format!(
                "did you mean `{key}{suffix}`? It names where the value is"
            ));
        }
    }
    Some(format!("did you mean `{}`?", nearest?.1))
}

/// Returns the one of `allowed` that is nearest to `word`, with its edit distance, if it is near enough.
fn nearest<'a>(word: &str, allowed: &[&'a str]) -> Option<(usize, &'a str)> {
    let plain = |word: &str| word.to_lowercase().replace(['-', '_'], "");
    let word = plain(word);
    let distances = allowed
        .iter()
        .map(|known| (strsim::osa_distance(&word, &plain(known)), *known));
    let (distance, known) = distances.min()?;
    (distance <= (word.len() / 3).clamp(1, 3)).then_some((distance, known))
}

/// Returns the headings of the tables whose keys pass `test`. The top level's is empty.
fn tables_with(test: impl Fn(&serde_json::Map<String, Value>) -> bool) -> Vec<String> {
    let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    let schema = settings.into_generator().into_root_schema_for::<Config>();
    let mut headings = Vec::new();
    let mut pending = vec![(schema.as_value(), String::new(), false)];
    while let Some((schema, path, is_list)) = pending.pop() {
        if let Some(items) = schema.get("items") {
            pending.push((items, path.clone(), true));
        }
        for choice in schema["anyOf"].as_array().into_iter().flatten() {
            pending.push((choice, path.clone(), is_list));
        }
        let Some(keys) = schema["properties"].as_object() else {
            continue;
        };
        for (key, inner) in keys {
            pending.push((inner, format!("{path}.{key}"), false));
        }
        if test(keys) {
            headings.push(match path.strip_prefix('.') {
                Some(name) if is_list => format!("[[{name}]]"),
                Some(name) => format!("[{name}]"),
                None => String::new(),
            });
        }
    }
    headings.sort();
    headings
}
