//! Guesses whether a text that a person typed is a secret, so that no output repeats it.
//!
//! A wrong guess in one direction only hides something harmless, so these tests lean towards "secret".

use std::path::Path;

use url::Url;

/// Parts of a name that mark its value as a secret wherever they stand.
const SECRET_PARTS: [&str; 11] = [
    "apikey",
    "token",
    "secret",
    "passw",
    "passphrase",
    "credential",
    "authorization",
    "cookie",
    "bearer",
    "webhook",
    "private",
];
/// Words that do so only on their own, since `path` and `keyboard` contain some of them.
const SECRET_WORDS: [&str; 11] = [
    "keys", "pw", "auth", "pat", "dsn", "sig", "pin", "cred", "creds", "login", "mnemonic",
];
/// Words that do so also at the end of another, as in `PGPASS` and `accessKey`.
const SECRET_ENDINGS: [&str; 3] = ["key", "pass", "pwd"];
/// How well-known kinds of token begin.
const TOKEN_PREFIXES: [&str; 10] = [
    "sk-",
    "sk_",
    "ghp_",
    "gho_",
    "github_pat_",
    "glpat-",
    "xoxb-",
    "xoxp-",
    "sgs_",
    "AKIA",
];

/// Whether the variable, flag, header or parameter `name` usually holds a secret.
pub fn is_secret_name(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let has_secret_ending =
        |word: &str| word != "bypass" && SECRET_ENDINGS.iter().any(|end| word.ends_with(end));
    SECRET_PARTS.iter().any(|part| name.contains(part))
        || runs(&name).any(|word| SECRET_WORDS.contains(&word) || has_secret_ending(word))
}

/// Whether `text` has a random-looking part, a URL with a password, or a value under a secret's name.
pub fn holds_secret(text: &str) -> bool {
    let text = without_digest(text);
    let is_random = |run: &str| {
        let has = |test: fn(&u8) -> bool| run.as_bytes().iter().any(test);
        let has_both_cases = has(u8::is_ascii_uppercase) && has(u8::is_ascii_lowercase);
        (run.len() >= 16 && has(u8::is_ascii_digit)) || (run.len() >= 24 && has_both_cases)
    };
    let mut words = text.split(|char: char| !char.is_ascii_alphanumeric() && !"-_".contains(char));
    let is_token = |word: &str| {
        let is_uuid = word.len() == 36 && word.split('-').map(str::len).eq([8, 4, 4, 4, 12]);
        is_uuid || TOKEN_PREFIXES.iter().any(|start| word.starts_with(start))
    };
    // A shell's command line or a header, as in `--password x` and `Bearer x`.
    let is_announced = text.split_whitespace().rev().skip(1).any(|word| {
        word.eq_ignore_ascii_case("bearer") || (word.starts_with('-') && is_secret_name(word))
    });
    is_announced
        || runs(text).any(is_random)
        || words.any(is_token)
        || has_login(text)
        || has_named_secret(text)
}

/// Whether `text` is surely no secret, such as a number, a few words or a URL without a query.
pub fn is_plain(text: &str) -> bool {
    let is_usual = |char: char| char.is_alphanumeric() || " _.,:/@~+*-".contains(char);
    // `utf8` and `x64` are words, and `hunter2` may be a password.
    let is_word = |run: &str| {
        run.len() <= 6
            || run.bytes().all(|byte| byte.is_ascii_digit())
            || run.bytes().all(|byte| byte.is_ascii_alphabetic())
    };
    text.chars().all(is_usual) && runs(text).all(is_word) && !holds_secret(text)
}

/// Whether `path`, which does not exist, is still a path and not a secret that was pasted in its place.
pub fn is_surely_a_path(path: &Path) -> bool {
    let text = path.to_string_lossy();
    let extension = path.extension().and_then(|it| it.to_str());
    let is_usual = |char: char| char.is_alphanumeric() || " _./~-".contains(char);
    let has_known_extension = extension.is_some_and(|extension| {
        ["pem", "txt", "json", "url", "crt", "der", "bin"].contains(&extension)
            || is_secret_name(extension)
    });
    text.chars().all(is_usual)
        && (text.contains('/') || has_known_extension)
        && !holds_secret(&text)
}

/// Splits `text` into its runs of ASCII letters and digits.
fn runs(text: &str) -> impl Iterator<Item = &str> {
    text.split(|char: char| !char.is_ascii_alphanumeric())
}

/// Drops the commit or digest that pins a package, as in `image@sha256:1a2b` and `repo@1a2b`.
fn without_digest(text: &str) -> &str {
    match text.rsplit_once('@') {
        Some((name, digest))
            if digest
                .trim_start_matches("sha256:")
                .bytes()
                .all(|byte| byte.is_ascii_hexdigit())
                && digest.len() >= 40 =>
        {
            name
        }
        _ => text,
    }
}

/// Whether `text` has `user:password@`, or a web address with a user, which is often a token.
fn has_login(text: &str) -> bool {
    if let Ok(url) = Url::parse(text)
        && url.scheme().starts_with("http")
        && !url.username().is_empty()
    {
        return true;
    }
    let after_scheme = text.split_once("://").map_or(text, |(_, rest)| rest);
    after_scheme.rsplit_once('@').is_some_and(|(login, _)| {
        login
            .split_once(':')
            .is_some_and(|(_, password)| !password.is_empty() && !password.starts_with('@'))
    })
}

/// Whether `text` has something like `password=x`, `Authorization: x` or `"token": "x"`.
fn has_named_secret(text: &str) -> bool {
    for (index, _) in text.match_indices(['=', ':']) {
        let before = text[..index].trim_end_matches(['"', '\'', ' ']);
        let mut names =
            before.rsplit(|char: char| !char.is_ascii_alphanumeric() && !"-_".contains(char));
        let value = text[index + 1..].trim_start();
        let is_port =
            text[index..].starts_with(':') && value.starts_with(|it: char| it.is_ascii_digit());
        if names.next().is_some_and(is_secret_name)
            && !value.is_empty()
            && !(is_port && before.contains("://"))
        {
            return true;
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn secrets_are_told_from_packages_flags_and_addresses() {
        for secret in [
            "postgresql://app:pw@db/app",
            "--db=mysql://app:p/w@db",
            "https://token@git.example.com/a.git",
            "https://example.com/mcp?apiKey=abc",
            "https://example.com/s/123e4567-e89b-12d3-a456-426614174000/mcp",
            "Authorization: Bearer abc",
            r#"{"accessToken": "abc"}"#,
            "Server=db;Password=abc",
            "--figma-api-key=abc",
            "sk-abc",
            "Bearer abc",
            "server --dbpass abc",
        ] {
            assert!(holds_secret(secret) && !is_plain(secret), "{secret}");
        }
        for harmless in [
            "@modelcontextprotocol/server-sequential-thinking@2026.8.31",
            "npm:@scope/name",
            "postgresql://app@db:5432/app",
            "http://auth:8080/mcp",
            "--db-path=notes.db",
            "git+https://example.com/a.git@0123456789abcdef0123456789abcdef01234567",
        ] {
            assert!(!holds_secret(harmless), "{harmless}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(17),
            failure_persistence: None,
            ..ProptestConfig::with_cases(128)
        })]

        #[test]
        fn a_random_key_is_found_in_any_text(before in "[^@]{0,20}", key in "[a-zA-Z0-9]{20}[0-9]", after in ".{0,20}") {
            let text = format!("{before}{key}{after}");
            prop_assert!(holds_secret(&text) && !is_surely_a_path(Path::new(&text)));
        }
    }
}
