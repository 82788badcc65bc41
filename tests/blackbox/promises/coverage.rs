//! Fails while the product has a kind of credential or upstream that the table lacks.

use std::collections::BTreeSet;
use std::path::Path;

use super::credential::Credential;
use super::upstream::Upstream;
use crate::floors::sources;

/// The prefix of each token that the gateway issues, and the credential that it is or why it is none.
const PREFIXES: [(&str, Result<Credential, &str>); 6] = [
    ("sgs_", Ok(Credential::Seat)),
    ("sga_", Ok(Credential::OidcSignIn)),
    ("sgx_", Ok(Credential::Delegated)),
    (
        "sgr_",
        Err("a refresh token is good only at the token endpoint"),
    ),
    (
        "sgc_",
        Err("an authorization code is good only at the token endpoint"),
    ),
    ("sgd_", Err("a registered client's id proves nothing")),
];

/// Verifiers that accept no real caller's token.
const NOT_FOR_CALLERS: [&str; 1] = [
    // `explain --as` and `check --replay` use it.
    "Simulated",
];

#[test]
fn every_verifier_has_a_credential() {
    let mut covered: BTreeSet<String> = NOT_FOR_CALLERS.map(str::to_owned).into();
    for credential in Credential::ALL {
        covered.insert(credential.traits().verifier.to_owned());
    }
    let mut found = words_after("impl Verifier for ");
    // A macro implements the trait for each forge, which has an `Api`.
    for forge in words_after("impl Api for ") {
        found.insert(format!("{forge}Verifier"));
    }
    assert_eq!(found, covered, "add a `Credential` for each new verifier");
}

#[test]
fn every_kind_of_token_that_the_gateway_issues_is_a_credential_or_says_why_not() {
    let mut found = BTreeSet::new();
    for word in words_after("\"sg") {
        if let Some((letters, _)) = word.split_once('_') {
            found.insert(format!("sg{letters}_"));
        }
    }
    let covered = PREFIXES.map(|(prefix, _)| prefix.to_owned());
    assert_eq!(found, covered.into(), "add each new prefix to `PREFIXES`");
}

#[test]
fn every_way_to_reach_an_upstream_is_in_the_table() {
    let covered: BTreeSet<String> = Upstream::ALL
        .iter()
        .map(|upstream| upstream.reached_by().to_owned())
        .collect();
    let mut found = words_after("impl Transport for ");
    found.extend(variants_of("Via"));
    assert_eq!(found, covered, "add an `Upstream` for each new transport");
    let families = ["Bridged", "StreamableHttp"].map(str::to_owned);
    assert_eq!(
        variants_of("Upstream"),
        families.into(),
        "add its cells too"
    );
}

/// Returns the code of both crates, without tests and comments.
fn product_code() -> String {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let mut code = String::new();
    for folder in ["middleware/src", "gateway/src"] {
        for file in sources(&root.join(folder)) {
            if file
                .strip_prefix(&root)
                .unwrap()
                .to_str()
                .unwrap()
                .contains("test")
            {
                continue;
            }
            let text = std::fs::read_to_string(file).unwrap();
            let before_tests = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
            for line in before_tests.lines() {
                if !line.trim_start().starts_with("//") {
                    code += line;
                    code += "\n";
                }
            }
        }
    }
    code
}

/// Returns each identifier that directly follows `marker` in the code.
fn words_after(marker: &str) -> BTreeSet<String> {
    let code = product_code();
    let words = code.split(marker).skip(1).map(first_word);
    words.filter(|word| !word.is_empty()).collect()
}

fn variants_of(name: &str) -> BTreeSet<String> {
    let code = product_code();
    let (_, rest) = code
        .split_once(&format!("enum {name} {{\n"))
        .unwrap_or_else(|| panic!("there is no enum {name}"));
    let (body, _) = rest.split_once("\n}").unwrap();
    let variants = body.lines().filter_map(|line| line.strip_prefix("    "));
    variants
        .map(first_word)
        .filter(|word| !word.is_empty())
        .collect()
}

fn first_word(text: &str) -> String {
    let is_in_word = |char: &char| char.is_alphanumeric() || *char == '_';
    text.chars().take_while(is_in_word).collect()
}
