//! Expands the `${...}` variables that Claude Code, Cursor and VS Code know.

use super::file::ClientFile;

/// A variable whose value the file does not give.
pub(super) enum Reference<'a> {
    /// `${NAME}` or `${env:NAME}`
    Environment(&'a str),
    /// `${input:ID}`, which VS Code asks each person for.
    Input(&'a str),
}

impl<'a> Reference<'a> {
    /// Parses `text` if all of it is one variable.
    pub fn of(text: &'a str) -> Option<Self> {
        let name = text.strip_prefix("${")?.strip_suffix('}')?;
        if name.contains('}') {
            return None;
        }
        if let Some(id) = name.strip_prefix("input:") {
            return Some(Self::Input(id));
        }
        let name = name.strip_prefix("env:").unwrap_or(name);
        let is_name = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
        (!name.is_empty() && name.bytes().all(is_name)).then_some(Self::Environment(name))
    }
}

/// Replaces the variables that stand for a folder or have a default, and a leading `~/`.
pub(super) fn expand(text: &str, file: &ClientFile) -> String {
    let text = match text.strip_prefix("~/") {
        Some(rest) => format!("${{userHome}}/{rest}"),
        None => text.to_owned(),
    };
    replace(&text, |name| match name {
        "workspaceFolder" | "workspaceRoot" | "CLAUDE_PROJECT_DIR" => {
            Some(file.project.to_str()?.to_owned())
        }
        "workspaceFolderBasename" => Some(file.project.file_name()?.to_str()?.to_owned()),
        "userHome" | "HOME" | "env:HOME" => std::env::var("HOME").ok(),
        "pathSeparator" | "/" => Some("/".to_owned()),
        _ => match name.strip_prefix("input:").map(|id| file.input(id)) {
            Some(input) if input["password"] != true => Some(input["default"].as_str()?.to_owned()),
            Some(_) => None,
            None => Some(name.split_once(":-")?.1.to_owned()),
        },
    })
}

/// Replaces each `${NAME}` and `${env:NAME}` for which `value_of` has a value.
pub(super) fn fill(text: &str, value_of: impl Fn(&str) -> Option<String>) -> String {
    replace(text, |name| match Reference::of(&format!("${{{name}}}"))? {
        Reference::Environment(name) => value_of(name),
        Reference::Input(_) => None,
    })
}

/// Whether `text` still has a variable.
pub(super) fn has_variable(text: &str) -> bool {
    text.split_once("${")
        .is_some_and(|(_, rest)| rest.contains('}'))
}

fn replace(mut text: &str, value_of: impl Fn(&str) -> Option<String>) -> String {
    let mut result = String::new();
    while let Some((before, rest)) = text.split_once("${")
        && let Some((name, after)) = rest.split_once('}')
    {
        result += before;
        result += &value_of(name).unwrap_or_else(|| format!("${{{name}}}"));
        text = after;
    }
    result + text
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(17),
            failure_persistence: None,
            ..ProptestConfig::with_cases(128)
        })]

        #[test]
        fn only_known_variables_change_and_their_values_are_not_expanded_again(text in "[${}:é a]{0,12}") {
            prop_assert_eq!(&fill(&text, |_| None), &text);
            let value_of = |name: &str| (name == "KEY").then(|| "${KEY}x".to_owned());
            prop_assert_eq!(fill(&format!("${{env:KEY}}{text}"), value_of), format!("${{KEY}}x{text}"));
        }
    }
}
