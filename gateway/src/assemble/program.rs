//! A route's command, and all that its processes are given.

use std::path::{Path, PathBuf};

use crate::config::{Context, Route};
use crate::error::UsageError;
use crate::upstream::bridge::Caller;
use crate::upstream::stdio::Program;

const ALWAYS_PASSED: [&str; 3] = ["PATH", "LANG", "TZ"];

pub(super) fn build(
    route: &Route,
    words: &[String],
    place: &str,
    cx: &Context,
) -> Result<Program, UsageError> {
    let table = route.process.clone().unwrap_or_default();
    let token_variable = route
        .upstream_token
        .as_ref()
        .and_then(|token| token.env.clone());
    let is_unusable =
        |name: &&String| name.is_empty() || name.contains(['=', '\0']) || Caller::is_variable(name);
    if let Some(name) = table
        .env
        .keys()
        .chain(&table.pass_env)
        .chain(&token_variable)
        .find(is_unusable)
    {
        let name = name.split('=').next().unwrap_or_default();
        let message = format!(
            "{name:?} cannot be set: give only a variable's name, and none that tells the caller"
        );
        return Err(cx.error(&format!("{place}.process"), message));
    }
    let absolute = |path: &Path| {
        std::path::absolute(cx.path(Path::new(".")).join(path))
            .map_err(|error| cx.error(&format!("{place}.process"), error))
    };
    let folder = absolute(table.dir.as_deref().unwrap_or(Path::new(".")))?;
    let (program, arguments) = words
        .split_first()
        .ok_or_else(|| cx.error(place, "`command` is empty"))?;
    let passed = ALWAYS_PASSED
        .map(str::to_owned)
        .into_iter()
        .chain(table.pass_env);
    Ok(Program {
        name: program.rsplit('/').next().unwrap_or(program).to_owned(),
        path: if program.contains('/') {
            folder.join(program)
        } else {
            PathBuf::from(program)
        },
        arguments: arguments.to_vec(),
        inherited: passed
            .filter_map(|name| std::env::var_os(&name).map(|value| (name, value)))
            .collect(),
        variables: table.env.into_iter().collect(),
        token_variable,
        homes: table.home.as_deref().map(absolute).transpose()?,
        folder,
    })
}
