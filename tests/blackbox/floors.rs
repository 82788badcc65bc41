//! Imports run one way. CONTRIBUTING.md draws the same floors.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

/// From the ground up. A module imports only from lower floors.
const LIBRARY: &[&[&str]] = &[
    &["base"],
    &["mcp", "store"],
    &["identity", "outbound"],
    &["policy", "verifiers"],
    &["stage"],
    &["layers", "graph"],
    &["connections"],
    &["gate", "pages"],
    &["sign_in"],
    &["upstream_token"],
    &["lib", "oauth", "seat", "testing", "util"],
];
const GATEWAY: &[&[&str]] = &[
    &["error"],
    &["control", "process", "secrets", "telemetry"],
    &["sandbox"],
    &["client", "config", "trail", "upstream"],
    &["assemble"],
    &["operator", "server"],
    &["commands"],
    &["main"],
];

#[test]
fn no_import_runs_upward() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    for (folder, floors) in [("middleware/src", LIBRARY), ("gateway/src", GATEWAY)] {
        let source = root.join(folder);
        let faults = sources(&source).into_iter().flat_map(|file| {
            let module = file.strip_prefix(&source).unwrap().with_extension("");
            faults(
                module.to_str().unwrap(),
                &std::fs::read_to_string(&file).unwrap(),
                floors,
            )
        });
        assert_eq!(faults.collect::<Vec<_>>(), [""; 0], "in {folder}");
    }
}

#[test]
fn every_way_of_importing_upward_is_noticed() {
    for (module, text, floors) in [
        ("base/body", "use crate::gate::Gate;", LIBRARY),
        ("base/body", "fn f() { crate::stage::step() }", LIBRARY),
        ("identity/mod", "use super::outbound::Client;", LIBRARY),
        ("mcp/json/key", "use super::super::super::policy;", LIBRARY),
        ("gate/mod", "use crate::{base::body, Body};", LIBRARY),
        ("gate/mod", "use crate::Body;", LIBRARY),
        ("attic/mod", "", LIBRARY),
        ("commands/dev/mod", "use super::seat::Args;", GATEWAY),
        ("commands/check", "use crate::commands::serve;", GATEWAY),
    ] {
        assert_eq!(faults(module, text, floors).len(), 1, "{text} in {module}");
    }
    assert!(
        faults(
            "gate/mod",
            "use crate::base::body::Body; // crate::Body",
            LIBRARY
        )
        .is_empty()
    );
}

/// Tests may import anything.
pub fn sources(folder: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let paths = paths.filter(|path| {
        !matches!(
            path.file_stem().unwrap().to_str(),
            Some("tests" | "test_support")
        )
    });
    paths
        .flat_map(|path| {
            if path.is_dir() {
                sources(&path)
            } else {
                vec![path]
            }
        })
        .filter(|path| path.extension().is_some_and(|extension| extension == "rs"))
        .collect()
}

fn faults(module: &str, text: &str, floors: &[&[&str]]) -> Vec<String> {
    let here: Vec<&str> = module.split('/').filter(|name| *name != "mod").collect();
    let floor = |name: &str| floors.iter().position(|floor| floor.contains(&name));
    let Some(own) = floor(here[0]) else {
        return vec![format!("{module} is on no floor")];
    };
    let is_allowed = |path: &[String]| match (path[0] == here[0], here.get(1)) {
        (true, Some(command)) if here[0] == "commands" => {
            path.get(1).is_some_and(|other| other == command)
        }
        (true, _) => true,
        (false, _) => floor(&path[0]).is_some_and(|theirs| theirs < own),
    };
    let wrong = imports(&here, text)
        .into_iter()
        .filter(|path| !is_allowed(path));
    wrong
        .map(|path| format!("{module} imports {}", path.join("::")))
        .collect()
}

/// Each path from the crate's root that `text` names, as far as its first brace. `crate::{` itself has an empty name.
fn imports(here: &[&str], text: &str) -> BTreeSet<Vec<String>> {
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let code = code.lines().map(|line| line.split("//").next().unwrap());
    let words = code.flat_map(|line| {
        line.split(|char: char| !(char.is_alphanumeric() || "_:$".contains(char)))
    });
    let absolute = |word: &str| {
        let names: Vec<&str> = word.split("::").collect();
        let ups = names.iter().take_while(|name| **name == "super").count();
        let path = match names[..] {
            ["crate" | "$crate", _, ..] => names[1..].to_vec(),
            ["super", _, ..] => [&here[..here.len().checked_sub(ups)?], &names[ups..]].concat(),
            _ => return None,
        };
        Some(path.into_iter().map(str::to_owned).collect())
    };
    words.filter_map(absolute).collect()
}
