//! Builds a stdio route's [`Program`] from `command` and `[route.process]`.

mod machine;
mod private;
mod sandbox;
mod unguarded;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use secrecy::SecretString;

pub use self::machine::{check_machine, diagnose};
use crate::config::upstream::{Process, SandboxMode};
use crate::config::{Config, Context, Route, Secret, state};
use crate::error::UsageError;
use crate::sandbox::files::is_source_file;
use crate::sandbox::homes::folder_of_route;
use crate::secrets::text_of;
use crate::upstream::bridge::Caller;
use crate::upstream::stdio::Program;

/// At the gateway's own priority, one caller's busy servers would delay everyone's requests.
const DEFAULT_NICE: u8 = 10;
const HIGHEST_NICE: u8 = 19;
/// Variables of the gateway's that every server gets, beside [`CERTIFICATE_VARIABLES`].
const ALWAYS_PASSED: [&str; 6] = [
    "PATH",
    "LANG",
    "TZ",
    "NODE_USE_SYSTEM_CA",
    "UV_NATIVE_TLS",
    "UV_SYSTEM_CERTS",
];
/// Variables that name the certificate authorities to trust. They are passed on, and what they name can be read.
const CERTIFICATE_VARIABLES: [&str; 10] = [
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "DENO_CERT",
    "AWS_CA_BUNDLE",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
];
/// Linux refuses to start a program with a variable of 128 KiB.
const LARGEST_SECRET: usize = 64 << 10;

/// Builds the program of `config.route[index]`, which must have a `command`.
pub(super) fn build(
    config: &Config,
    index: usize,
    cx: &mut Context,
) -> Result<Program, UsageError> {
    let route = &config.route[index];
    let place = &format!("route.{index}.process");
    let table = route.process.clone().unwrap_or_default();
    let words = route.command.as_deref().unwrap_or_default();
    let Some((program, arguments)) = words.split_first() else {
        return Err(cx.error(place, "`command` is empty"));
    };
    let token_variable = route.upstream_token.as_ref().and_then(|it| it.env.clone());
    check_variable_names(&table, token_variable.as_ref(), place, cx)?;
    for (key, path) in [("home", &table.home), ("dir", &table.dir)] {
        if let Some(path) = path
            && path.to_string_lossy().starts_with('~')
        {
            let message = format!("`{key}` does not expand ~: write the full path");
            return Err(cx.error(&format!("{place}.{key}"), message));
        }
    }

    let nice = table.nice.unwrap_or(DEFAULT_NICE);
    if nice > HIGHEST_NICE {
        let message = format!("`nice` is {nice}: write a number from 0 to {HIGHEST_NICE}");
        return Err(cx.error(&format!("{place}.nice"), message));
    }

    let folder = absolute(table.dir.as_deref().unwrap_or(Path::new(".")), cx)?;
    let mut arguments = arguments.to_vec();
    let mut working_folder = None;
    if table.dir.is_some() && table.home.is_none() {
        working_folder = Some(folder.clone());
    } else {
        locate_scripts(&mut arguments, &folder);
    }
    let mut built = Program {
        name: program.rsplit('/').next().unwrap_or(program).to_owned(),
        path: if program.contains('/') {
            folder.join(program)
        } else {
            PathBuf::from(program)
        },
        arguments,
        inherited: inherited_variables(&table),
        variables: table.env.clone(),
        secrets: read_secrets(&table, place, cx)?,
        token_variable,
        working_folder,
        homes: homes_of(route, config, cx)?,
        nice,
        sandbox: None,
    };
    if table.sandbox != Some(SandboxMode::Off) {
        built.sandbox = Some(sandbox::build(config, index, &built, cx)?);
    }
    Ok(built)
}

/// Returns the folder that holds the homes of `route`.
fn homes_of(route: &Route, config: &Config, cx: &Context) -> Result<PathBuf, UsageError> {
    match route.process.as_ref().and_then(|it| it.home.as_deref()) {
        Some(home) => absolute(home, cx),
        None => {
            let all_routes = from_current_folder(&state::homes(config, cx), cx)?;
            Ok(all_routes.join(folder_of_route(&route.path)))
        }
    }
}

/// Makes a path from the configuration absolute.
fn absolute(path: &Path, cx: &Context) -> Result<PathBuf, UsageError> {
    from_current_folder(&cx.path(path), cx)
}

/// Makes a path absolute that [`Context::path`] has already resolved.
fn from_current_folder(path: &Path, cx: &Context) -> Result<PathBuf, UsageError> {
    std::path::absolute(Path::new(".").join(path))
        .map_err(|error| cx.error("", format!("cannot find the current folder: {error}")))
}

/// Gives the full path of each script in `folder` that an argument names, as in `["node", "server.js"]`.
///
/// The process starts in its caller's home, so the name alone would lead nowhere.
fn locate_scripts(arguments: &mut [String], folder: &Path) {
    for argument in arguments {
        let path = folder.join(&*argument);
        let is_script = is_source_file(&path) || argument.ends_with(".sh");
        if is_script
            && path.is_file()
            && let Some(full) = path.to_str()
        {
            *argument = full.to_owned();
        }
    }
}

fn check_variable_names(
    table: &Process,
    token_variable: Option<&String>,
    place: &str,
    cx: &Context,
) -> Result<(), UsageError> {
    let names = (table.env.keys())
        .chain(&table.pass_env)
        .chain(table.secret_files.keys())
        .chain(token_variable);
    for name in names {
        if name.is_empty() || name.contains(['=', '\0']) || Caller::is_variable(name) {
            // What follows an `=` may be a secret.
            let name = name.split('=').next().unwrap_or_default();
            let message = format!(
                "{name:?} cannot be set: give only a variable's name, and none that tells the caller"
            );
            return Err(cx.error(place, message));
        }
    }
    for name in table.secret_files.keys() {
        if table.env.contains_key(name) || token_variable == Some(name) {
            let message = format!("{name:?} is set twice: keep only one of its values");
            return Err(cx.error(&format!("{place}.secret_files"), message));
        }
    }
    Ok(())
}

/// Returns those of the gateway's own variables that the route's processes get.
fn inherited_variables(table: &Process) -> Vec<(String, OsString)> {
    let is_confined = table.sandbox != Some(SandboxMode::Off);
    let names = (ALWAYS_PASSED.into_iter())
        .chain(CERTIFICATE_VARIABLES)
        .chain(table.pass_env.iter().map(String::as_str));
    let mut variables = Vec::new();
    for name in names {
        // A confined process could not write to the gateway's folders, and has its own.
        let has_its_own = match name {
            "HOME" => is_confined || table.home.is_some(),
            "TMPDIR" => is_confined,
            _ => false,
        };
        if !has_its_own && let Some(value) = std::env::var_os(name) {
            variables.push((name.to_owned(), value));
        }
    }
    variables
}

/// Reads the values of `secret_files`. A value may have several lines, as a PEM key has.
fn read_secrets(
    table: &Process,
    place: &str,
    cx: &mut Context,
) -> Result<Vec<(String, Secret)>, UsageError> {
    let mut secrets = Vec::new();
    for (name, file) in &table.secret_files {
        let place = &format!("{place}.secret_files.{name}");
        let bytes = cx.secret_bytes(place, file)?;
        let path = cx.path(file);
        let text = text_of(&path, bytes).map_err(|cause| cx.error(place, cause))?;
        let value = text.trim().replace("\r\n", "\n");
        if value.is_empty() || value.contains('\0') || value.len() > LARGEST_SECRET {
            let message = format!(
                "{} must hold the value of {name}, as text of at most 64KiB",
                path.display()
            );
            return Err(cx.error(place, message));
        }
        secrets.push((name.clone(), SecretString::from(value).into()));
    }
    Ok(secrets)
}
