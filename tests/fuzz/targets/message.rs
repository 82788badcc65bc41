//! `Message::parse` and the guard admit and read exactly what a model of docs/http.md does, on serde_json.

#![no_main]

use std::collections::HashSet;
use std::sync::LazyLock;

use libfuzzer_sys::fuzz_target;
use seatgate::{AntiSpoofLayer, Limits, Message, Refusal};
use seatgate_fuzz::{Tree, fold};

/// Low, so that inputs reach it.
const DEPTH: usize = 12;
const PROTO: &str = "__proto__";
const GUARDED: [&str; 8] = [
    "userid",
    "agentid",
    "agentidentitynodeid",
    "githublogin",
    "from",
    "sender",
    "authorlogin",
    "agent.authorlogin",
];

static LIMITS: LazyLock<Limits> =
    LazyLock::new(|| Limits::default().depth(DEPTH).expect("a valid depth"));
static GUARD: LazyLock<AntiSpoofLayer> = LazyLock::new(|| {
    AntiSpoofLayer::default()
        .allow("mail", ["from"])
        .expect("a guarded key")
});
static NESTED_GUARD: LazyLock<AntiSpoofLayer> = LazyLock::new(|| GUARD.clone().nested(true));

fuzz_target!(|bytes: &[u8]| {
    let tree = str::from_utf8(bytes).ok().and_then(Tree::parse);
    let expected = tree.as_ref().and_then(model);
    let message = match Message::parse(bytes.to_vec(), &LIMITS) {
        Ok(message) => message,
        Err(refusal) => {
            return assert_eq!(expected, None, "a sound message was refused: {refusal}");
        }
    };
    let reading = Reading {
        id: message.id().map(part),
        method: message.method().map(str::to_owned),
        name: message.name().map(str::to_owned),
        params: message.params().map(part),
        arguments: message.arguments().map(part),
        version: message.protocol_version().map(str::to_owned),
    };
    assert_eq!(Some(&reading), expected.as_ref());
    assert_eq!(message.as_bytes(), bytes);
    check_guard(&GUARD, false, &message, &reading);
    check_guard(&NESTED_GUARD, true, &message, &reading);

    let answer = Refusal::DeniedByPolicy.to_json(Some(&message));
    let answer = Tree::parse(&answer).expect("a refusal is JSON");
    assert!(
        reading.method.is_none() || reading.id.is_none() || answer.get("id") == reading.id.as_ref()
    );
});

#[derive(Debug, Default, PartialEq)]
struct Reading<'a> {
    id: Option<Tree<'a>>,
    method: Option<String>,
    name: Option<String>,
    params: Option<Tree<'a>>,
    arguments: Option<Tree<'a>>,
    version: Option<String>,
}

fn part(text: &str) -> Tree<'_> {
    Tree::parse(text).expect("a part of a message is JSON")
}

/// What the message says, or `None` if it has to be refused. So for the helpers below.
fn model<'a>(root: &Tree<'a>) -> Option<Reading<'a>> {
    let [version, id, method, params, result, error] =
        ["jsonrpc", "id", "method", "params", "result", "error"].map(|key| member(Some(root), key));
    let id = id?;
    let method = method?;
    let result = result?;
    let error = error?;
    let params = object(params?)?;
    let is_id = |id: &Tree<'_>| match id {
        Tree::Scalar("null") => error.is_some(),
        Tree::Scalar(raw) => !["true", "false"].contains(raw),
        _ => false,
    };
    let is_sound = is_unambiguous(root, 1)
        && member(Some(root), PROTO)?.is_none()
        && version??.text()? == "2.0"
        && [method, result, error].iter().flatten().count() == 1
        && id.is_none_or(is_id);
    let mut reading = is_sound.then(|| Reading {
        id: id.cloned(),
        params: params.cloned(),
        ..Reading::default()
    })?;
    let Some(method) = method else {
        return Some(reading);
    };

    let method = method.text()?;
    let name_key = match method.as_str() {
        "tools/call" | "prompts/get" => Some("name"),
        "resources/read" => Some("uri"),
        "tasks/get" | "tasks/update" | "tasks/cancel" => Some("taskId"),
        other if fold(other.trim()) == "tools/call" => return None,
        _ => None,
    };
    if let Some(key) = name_key
        && let Some(name) = member(params, key)?
    {
        reading.name = Some(name.text()?);
    }
    let arguments = member(params, "arguments")?;
    if name_key == Some("name") {
        reading.arguments = object(arguments)?.cloned();
    }
    reading.version = member(
        member(params, "_meta")?,
        "io.modelcontextprotocol/protocolVersion",
    )?
    .and_then(Tree::text);
    let is_whole = method != "tools/call" || id.is_some() && reading.name.is_some();
    (is_whole && member(params, PROTO)?.is_none()).then_some(Reading {
        method: Some(method),
        ..reading
    })
}

fn member<'t, 'a>(object: Option<&'t Tree<'a>>, name: &str) -> Option<Option<&'t Tree<'a>>> {
    let Some(object) = object else {
        return Some(None);
    };
    let folded = name.to_ascii_lowercase();
    object
        .members()
        .iter()
        .all(|(key, _)| key == name || fold(key) != folded)
        .then(|| object.get(name))
}

fn object<'t, 'a>(value: Option<&'t Tree<'a>>) -> Option<Option<&'t Tree<'a>>> {
    match value {
        None | Some(Tree::Scalar("null")) => Some(None),
        Some(Tree::Object(_)) => Some(value),
        Some(_) => None,
    }
}

fn is_unambiguous(tree: &Tree<'_>, level: usize) -> bool {
    let mut seen = HashSet::new();
    match tree {
        Tree::Scalar(_) => true,
        _ if level > DEPTH => false,
        Tree::Array(elements) => elements
            .iter()
            .all(|element| is_unambiguous(element, level + 1)),
        Tree::Object(members) => members.iter().all(|(key, value)| {
            seen.insert(if level <= 2 { fold(key) } else { key.clone() })
                && is_unambiguous(value, level + 1)
        }),
    }
}

fn check_guard(guard: &AntiSpoofLayer, nested: bool, message: &Message, reading: &Reading<'_>) {
    let arguments = reading
        .arguments
        .as_ref()
        .filter(|_| reading.method.as_deref() == Some("tools/call"));
    // The Python SDK decodes an argument that is a string of JSON.
    let strings: Vec<(String, String)> = (arguments.map(Tree::members).unwrap_or_default().iter())
        .filter_map(|(key, value)| Some((format!("{}.", fold(key)), value.lossy_text()?)))
        .filter(|(key, text)| {
            (nested || key == "agent.") && text.trim_start().starts_with(['{', '['])
        })
        .collect();
    let hits = |is_proto: fn(&str) -> bool| {
        let mut found = Vec::new();
        if let Some(tree) = arguments {
            dotted_paths(tree, "", nested, is_proto, &mut found);
        }
        for (at, tree) in strings
            .iter()
            .filter_map(|(at, text)| Some((at, Tree::parse(text)?)))
        {
            dotted_paths(&tree, at, nested, is_proto, &mut found);
        }
        found.retain(|path| GUARDED.contains(&path.as_str()));
        found.retain(|path| path != "from" || reading.name.as_deref() != Some("mail"));
        found
    };
    // JavaScript knows one spelling of `__proto__`, so the guard is free to see through the others or not.
    match guard.check(message) {
        Ok(()) => assert_eq!(hits(|key| key == PROTO), [""; 0], "a guarded key passed"),
        // What only looks like JSON may be refused too.
        Err(Refusal::IdentitySpoof(_))
            if strings.iter().any(|(_, text)| Tree::parse(text).is_none()) => {}
        Err(Refusal::IdentitySpoof(key)) => {
            assert!(
                hits(|key| fold(key) == PROTO).contains(&fold(&key)),
                "{key} is not there"
            );
        }
        Err(other) => panic!("the guard answered: {other}"),
    }
}

fn dotted_paths(
    tree: &Tree<'_>,
    at: &str,
    nested: bool,
    is_proto: fn(&str) -> bool,
    found: &mut Vec<String>,
) {
    if let Tree::Array(elements) = tree {
        for element in elements {
            dotted_paths(element, at, nested, is_proto, found);
        }
    }
    for (key, value) in tree.members() {
        if is_proto(key) {
            dotted_paths(value, at, nested, is_proto, found);
            continue;
        }
        let key = fold(key);
        found.push(format!("{at}{key}"));
        let below = if nested {
            format!("{key}.")
        } else {
            format!("{at}{key}.")
        };
        found.extend(nested.then_some(key));
        dotted_paths(value, &below, nested, is_proto, found);
    }
}
