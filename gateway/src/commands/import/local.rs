//! Turns a server that the client starts into a route with `command`.

use std::path::{Path, PathBuf};

use toml_edit::{Array, Item, Table, value};
use url::Url;

use super::draft::{Draft, HIDDEN, Origin, is_usable_name};
use super::file::Server;
use super::harmless::{CommandLine, is_runner, is_windows_path, names_a_place};
use super::variables::{expand, has_variable};
use crate::config::sensitive::{holds_secret, is_secret_name, is_surely_a_path};
use crate::upstream::bridge::Caller;

/// The extensions of files in which a server keeps its data.
const DATA_FILES: [&str; 5] = ["db", "sqlite", "sqlite3", "duckdb", "jsonl"];
/// Where the reference memory server keeps its graph. By default that is beside its code, for all callers.
const MEMORY_FILE: &str = "MEMORY_FILE_PATH";
/// Variables whose paths the sandbox opens by itself, or that are only searched.
const OPEN_PATHS: [&str; 5] = [
    "PATH",
    "PYTHONPATH",
    "NODE_PATH",
    "CLASSPATH",
    "LD_LIBRARY_PATH",
];

pub(super) fn convert(server: &Server, draft: &mut Draft<'_>) {
    if let Some(cwd) = &server.cwd {
        let cwd = expand(cwd, draft.file);
        check_portable("`cwd`", &cwd, draft);
        draft.process["dir"] = value(draft.file.project.join(cwd).display().to_string());
        draft.note("all callers' processes start in its `cwd`, which they can only read");
    }
    let words = words(server);
    let command = command(&words, server.cwd.is_some(), draft);
    draft.route["command"] = value(Array::from_iter(command));

    let mut env = server.env.clone();
    let is_memory_server = |word: &String| word.contains("server-memory");
    if words.iter().any(is_memory_server) {
        env.entry(MEMORY_FILE.to_owned()).or_default();
    }
    for (name, text) in &env {
        variable(name, &expand(text, draft.file), draft);
    }
}

/// Returns the program and its arguments, without the `cmd /c` that Windows needs.
pub(super) fn words(server: &Server) -> Vec<String> {
    let program = server.command.clone().unwrap_or_default();
    let mut words = vec![program.clone()];
    // Cursor takes a whole command line in `command`.
    if program.contains(' ')
        && !program.contains('\\')
        && (!program.starts_with(['/', '~', '$']) || program.contains(" -"))
        && let Some(split) = shlex::split(&program)
    {
        words = split;
    }
    words.extend(server.args.iter().cloned());
    if let [shell, flag, _, ..] = &words[..]
        && ["cmd", "cmd.exe"].contains(&shell.to_ascii_lowercase().as_str())
        && flag.eq_ignore_ascii_case("/c")
    {
        words.drain(..2);
        if let [line] = &words[..]
            && !line.contains('\\')
            && let Some(split) = shlex::split(line)
        {
            words = split;
        }
    }
    if let Some(program) = words.first_mut()
        && let Some(bare) = program
            .strip_suffix(".cmd")
            .or(program.strip_suffix(".exe"))
    {
        *program = bare.to_owned();
    }
    words
}

fn command(words: &[String], has_cwd: bool, draft: &mut Draft<'_>) -> Vec<String> {
    let program = words
        .first()
        .map_or("", |it| it.rsplit('/').next().unwrap_or(it));
    if program.trim().is_empty() {
        draft.leave_out("its `command` is empty");
    } else if ["docker", "podman"].contains(&program) {
        draft.process["sandbox"] = value("off");
        draft.leave_out(
            r#"a container needs sandbox = "off", so that its callers are not kept apart"#,
        );
    }
    let mut command = Vec::new();
    let mut follows_secret_flag = false;
    let mut line = CommandLine::default();
    for (index, written) in words.iter().enumerate() {
        let mut word = expand(written, draft.file);
        let is_explained = line.explains(&word) || is_existing_path(&word);
        let what = match index {
            0 => "the program".to_owned(),
            _ => format!("argument {index}"),
        };
        let is_flag = word.starts_with('-') && !word.starts_with("--no-");
        // As written, `${PASSWORD:-default}` still has its name.
        let is_secret = holds_secret(written)
            || holds_secret(&word)
            || (follows_secret_flag && !word.starts_with("--"));
        follows_secret_flag = is_flag && !word.contains('=') && is_secret_name(&word);
        if is_secret && !is_existing_path(&word) {
            draft.leave_out(format!(
                "{what} looks like a secret, and any process can read a command line: give it to the \
                 server in `env`, and import again"
            ));
            command.push(HIDDEN.to_owned());
            continue;
        }
        check_portable(&what, &word, draft);
        if !is_explained && draft.hides_doubtful(&what) {
            command.push(HIDDEN.to_owned());
            continue;
        }
        let in_project = draft.file.project.join(&word);
        let is_project_folder =
            index > 0 && ["--directory", "--project"].contains(&words[index - 1].as_str());
        if index > 0
            && !has_cwd
            && let Some(moved) = data_argument(&word)
        {
            note_moved(&what, draft);
            word = moved;
        } else if !has_cwd
            && ((word.contains(['/', '.']) && in_project.is_file())
                || (is_project_folder && in_project.is_dir()))
        {
            word = in_project
                .components()
                .collect::<PathBuf>()
                .display()
                .to_string();
        } else if index == 0 && word.starts_with('/') && !in_project.exists() && is_runner(program)
        {
            draft.note(format!(
                "{word:?} does not exist on this machine, so {program} is looked up in PATH"
            ));
            program.clone_into(&mut word);
        } else if word.starts_with('/') && !Path::new(&word).exists() {
            draft.note(format!("{word:?} does not exist on this machine"));
        } else if word.starts_with('/') && Path::new(&word).is_dir() {
            draft.note(format!(
                r#"every caller can read {word:?}: add it to `write` to share changes, or write "." for each caller's home"#
            ));
        }
        note_port(&word, draft);
        command.push(word);
    }
    command
}

/// Leaves the server out if `text` cannot mean here what it meant to the client.
fn check_portable(what: &str, text: &str, draft: &mut Draft<'_>) {
    if has_variable(text) || text.contains("{home}") {
        draft.leave_out(format!("{what} has a variable: write its value"));
    } else if is_windows_path(text) {
        draft.leave_out(format!(
            "{what} is a path on Windows: write the one on this machine"
        ));
    }
}

fn variable(name: &str, text: &str, draft: &mut Draft<'_>) {
    if !is_usable_name(name) {
        return draft.leave_out("`env` has a name that is no variable's");
    }
    if Caller::is_variable(name) || ["HOME", "TMPDIR"].contains(&name) {
        return draft.note(format!(
            "{name} is not carried over, since the gateway sets it for each caller"
        ));
    }
    if name != MEMORY_FILE && is_windows_path(text) {
        return draft.note(format!(
            "{name} is not carried over, since it is a path on Windows"
        ));
    }
    let is_path = is_existing_path(text)
        || (text.starts_with('/') && OPEN_PATHS.contains(&name) && !has_variable(text))
        || (text.starts_with('/')
            && is_surely_a_path(Path::new(text))
            && (names_a_place(name)
                || Path::new(text).extension().is_some()
                || !is_secret_name(name)));
    let origin = if name == MEMORY_FILE {
        if !text.is_empty() {
            note_moved(name, draft);
        }
        Origin::Text("{home}/memory.jsonl".to_owned())
    } else if is_path && let Some(file) = data_file(text) {
        note_moved(name, draft);
        Origin::Text(format!("{{home}}/{file}"))
    } else if is_path {
        if !OPEN_PATHS.contains(&name) {
            draft.note(format!(
                "the sandbox closes the path in {name}: add it to `read` or `write`, or begin it with {{home}}"
            ));
        }
        Origin::Text(text.to_owned())
    } else {
        note_port(text, draft);
        if name.ends_with("PORT") && text.parse::<u16>().is_ok_and(|port| port != 443) {
            draft.note(format!(
                "if it connects to the port in {name}, add that to `ports`"
            ));
        }
        match draft.place(name, text, true) {
            // `pass_env` cannot rename a variable.
            Origin::Environment(other) if other != name => draft.keep_in_file(name, text),
            origin => origin,
        }
    };
    let table = || Item::Table(Table::new());
    match origin {
        Origin::Text(text) => draft.process.entry("env").or_insert_with(table)[name] = value(text),
        Origin::File(path) => {
            draft.process.entry("secret_files").or_insert_with(table)[name] = value(path);
        }
        Origin::Environment(_) => {
            draft.note(format!(
                "{name} comes from the gateway's own environment: set it there"
            ));
            let names = draft
                .process
                .entry("pass_env")
                .or_insert(value(Array::new()));
            if let Some(names) = names.as_array_mut() {
                names.push(name);
            }
        }
        Origin::Personal(mut key) => {
            key["env"] = value(name);
            draft.personal_key = Some(key);
        }
    }
}

/// Returns the argument with its data file moved to the working folder, which is the caller's home.
fn data_argument(word: &str) -> Option<String> {
    let (flag, path) = match word.split_once('=') {
        Some((flag, path)) if flag.starts_with('-') => (format!("{flag}="), path),
        _ => (String::new(), word),
    };
    if !path.starts_with('/') {
        return None;
    }
    Some(flag + data_file(path)?)
}

/// Returns the name of the file at `path`, if it is one that a server keeps its data in.
fn data_file(path: &str) -> Option<&str> {
    let path = Path::new(path);
    if !DATA_FILES.contains(&path.extension()?.to_str()?) {
        return None;
    }
    path.file_name()?.to_str()
}

fn note_moved(what: &str, draft: &mut Draft<'_>) {
    draft.note(format!(
        "{what} now names a file in each caller's home: the old file is not copied"
    ));
}

/// Notes a URL that the sandbox would not let the server connect to.
fn note_port(text: &str, draft: &mut Draft<'_>) {
    if let Ok(url) = Url::parse(text)
        && url.has_host()
        && url.port_or_known_default() != Some(443)
        && !url.scheme().ends_with("+https")
    {
        draft.note("it is given a URL whose port is not 443: add that port to `ports`");
    }
}

fn is_existing_path(text: &str) -> bool {
    text.starts_with('/') && Path::new(text).exists()
}
