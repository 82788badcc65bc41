//! `check --replay`: compares what a draft and the current configuration do with each recorded call.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use wildmatch::WildMatch;

use super::judge::{Fate, Judge};
use super::report::{Change, Report};
use crate::config::rule::Rule;
use crate::config::{Config, ConfigFlag, Context, FILE_NAME, Purpose};
use crate::error::UsageError;
use crate::trail::{self, Line};

/// Replays the audit `files` and prints what the draft `config` would change.
///
/// The draft is compared with the configuration in the file `current`, which by default is the usual file beside it.
/// Without one, and for a call that it cannot judge, the recorded verdict stands in.
///
/// # Errors
///
/// Fails on a mistake in either configuration, or if a file cannot be read.
pub fn run(
    config: Config,
    cx: Context,
    current: Option<&Path>,
    files: &[PathBuf],
    as_json: bool,
) -> anyhow::Result<ExitCode> {
    let named = current.map(Path::to_owned);
    let beside = file_beside(&cx);
    let mut draft = Judge::new(config, cx)?;
    let mut report = Report::default();
    let mut current = None;
    if let Some(file) = named.clone().or(beside) {
        match judge_of(&file) {
            Ok(judge) => {
                current = Some(judge);
                report.compared_with = Some(file.display().to_string());
            }
            Err(error) if named.is_some() => return Err(error.into()),
            // The draft may be the repair of the current file.
            Err(error) => eprintln!("The current file is not valid, and was left out: {error}"),
        }
    }

    let gaps = trail::read(files, "", |line, _| {
        match recorded_fate(line, current.is_some()) {
            Some(recorded) => match change(line, recorded, &mut draft, current.as_mut()) {
                Some((change, why)) => report.add(change, line, &why),
                None => report.keep(),
            },
            None => report.skip(line),
        }
        Ok(())
    })?;
    report.print(as_json)?;
    gaps.report();
    Ok(ExitCode::SUCCESS)
}

/// Returns the usual configuration file in the folder of `draft`, unless it is the draft itself.
fn file_beside(draft: &Context) -> Option<PathBuf> {
    let own = draft.file()?.canonicalize().ok()?;
    let file = draft.path(Path::new(FILE_NAME));
    if file.canonicalize().ok()? == own {
        return None;
    }
    Some(file)
}

fn judge_of(file: &Path) -> Result<Judge, UsageError> {
    let flag = ConfigFlag {
        config: Some(file.to_owned()),
    };
    let (config, cx) = flag.load(Purpose::Check)?;
    Ok(Judge::new(config, cx)?.without_reporting_rules())
}

/// Returns what became of the recorded call. It is `None` if something other than admission or rules decided it.
///
/// The trail does not say whether a tool lock lacked a tool or had another definition. So such a call counts only if
/// the replay `has_current`, whose lock tells.
fn recorded_fate(line: &Line<'_>, has_current: bool) -> Option<Fate> {
    match (&*line.verdict, &*line.reason) {
        _ if line.event.is_some() || !line.caller.is_some() => None,
        ("allow" | "report", _) | ("deny", "rate-limited") => Some(Fate::Allowed),
        ("deny", "approval-required") => Some(Fate::NeedsApproval),
        ("deny", "denied-by-policy" | "insufficient-scope" | "not-admitted") => Some(Fate::Denied),
        ("deny", "tool-changed") if has_current => Some(Fate::Denied),
        _ => None,
    }
}

/// Returns how and why `draft` changes the call of `line`, or `None` if it does not. A call that would need approval
/// is always returned, since each is work for someone.
fn change(
    line: &Line<'_>,
    recorded: Fate,
    draft: &mut Judge,
    current: Option<&mut Judge>,
) -> Option<(Change, String)> {
    let (fate, why) = draft.judge(line);
    let mut before = recorded;
    if let Some(current) = current {
        match current.judge(line).0 {
            Fate::DependsOnRule if fate == Fate::DependsOnRule => {
                // Whatever was not recorded, the same rules decide alike.
                if rules_about(line, current).eq(rules_about(line, draft)) {
                    return None;
                }
            }
            Fate::DependsOnRule | Fate::Unknown => {}
            known => before = known,
        }
    }
    let change = match fate {
        Fate::NeedsApproval => Change::Approval,
        Fate::DependsOnRule | Fate::Unknown => Change::Unknown,
        _ if fate == before => return None,
        Fate::Allowed => Change::Gain,
        Fate::Denied => Change::Loss,
    };
    Some((change, why))
}

/// Returns the rules of `judge` that could cover the call of `line`. For a tool, those about other things are left out.
fn rules_about<'a>(line: &Line<'_>, judge: &'a Judge) -> impl Iterator<Item = &'a Rule> + use<'a> {
    let tool = line.tool.get().map(str::to_lowercase);
    let route = judge.route(&line.route);
    let rules = route.into_iter().flat_map(|route| &route.rule);
    rules.filter(move |rule| {
        let (Some(tool), None) = (&tool, &rule.methods) else {
            return true;
        };
        let Some(globs) = &rule.tools else {
            return rule.prompts.is_none() && rule.resources.is_none();
        };
        let may_match = |glob: &String| WildMatch::new(&glob.trim().to_lowercase()).matches(tool);
        !tool.is_ascii() || globs.iter().any(may_match)
    })
}
