//! `seatgate tools`: writes what the routes' servers offer into lock files, and shows how a server
//! differs from its file.

mod diff;

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context as _, anyhow, bail};
use seatgate::ToolLock;
use seatgate::pages::visible;
use seatgate::upstream_token::UpstreamToken;
use serde_json::json;

use self::diff::Difference;
use crate::assemble::connections::connector;
use crate::assemble::routes::Routes;
use crate::assemble::simulation::doctors_gate;
use crate::assemble::tools_lock;
use crate::config::route::choose_routes;
use crate::config::upstream::Token;
use crate::config::{Config, ConfigFlag, Context, Purpose};
use crate::error::UsageError;
use crate::operator::{catalog, connections};
use crate::secrets::{LARGEST_FILE, read_file, text_of};

/// The arguments of `seatgate tools`.
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Write what each route's server offers into its tools_lock file
    Lock {
        #[command(flatten)]
        choice: Choice,
        /// Write the lock to stdout, and to no file
        #[arg(long, requires = "route")]
        print: bool,
    },
    /// Show how each server differs from its lock file; the status is 1 if any does
    Diff {
        #[command(flatten)]
        choice: Choice,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
}

/// Which servers are asked, and as whom.
#[derive(clap::Args)]
struct Choice {
    #[command(flatten)]
    flag: ConfigFlag,
    /// Only this route [default: all that have tools_lock]
    #[arg(long, value_name = "PATH")]
    route: Option<String>,
    /// Ask with this user's connection, and keep the locked tools that they do not see
    #[arg(long, value_name = "USER")]
    user: Option<String>,
}

/// The configuration, and its routes built without their locks.
struct Survey {
    config: Config,
    cx: Context,
    routes: Routes,
    /// The indexes of the routes to ask.
    chosen: Vec<usize>,
    user: Option<String>,
}

/// A route's lock as it is on disk, and as its server would have it.
struct Comparison {
    /// `None` if there is no file yet.
    locked: anyhow::Result<Option<ToolLock>>,
    offered: ToolLock,
}

/// Runs `seatgate tools`. A route whose server cannot be asked gives status 1, and does not keep the
/// others from being done.
///
/// # Errors
///
/// Fails on a mistake in the configuration, or if no route has a lock.
pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let is_good = match args.action {
        Action::Lock { choice, print } if print => {
            let mut survey = Survey::new(choice, false)?;
            for index in survey.chosen.clone() {
                let text = file_text(&survey.compare(index).await?.offered)?;
                say!("{}", text.trim_end());
            }
            true
        }
        Action::Lock { choice, .. } => lock_all(Survey::new(choice, true)?).await,
        Action::Diff { choice, json } => diff_all(Survey::new(choice, true)?, json).await,
    };
    Ok(if is_good {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

/// Writes each route's file, and returns whether that worked for all.
async fn lock_all(mut survey: Survey) -> bool {
    let mut is_good = true;
    let mut written = Vec::new();
    for index in survey.chosen.clone() {
        if let Err(error) = lock(&mut survey, index, &mut written).await {
            survey.complain(index, &error);
            is_good = false;
        }
    }
    is_good
}

/// Writes the file of the route at `index`. `written` has the path and text of each file so far.
async fn lock(
    survey: &mut Survey,
    index: usize,
    written: &mut Vec<(PathBuf, String)>,
) -> anyhow::Result<()> {
    let Comparison { locked, offered } = survey.compare(index).await?;
    let path = survey.file(index).unwrap_or_default();
    let name = path.display();
    let text = file_text(&offered)?;
    if written
        .iter()
        .any(|(other, theirs)| *other == path && *theirs != text)
    {
        bail!("{name} is also the lock of a route with other tools: give each route its own file");
    }
    // A mistyped `tools_lock` must not cost anyone a file.
    let locked =
        locked.map_err(|error| anyhow!("{error:#}; to replace the file, delete it first"))?;
    let route = &survey.config.route[index].path;
    let count = offered.tools().len();
    let differences = diff::between(locked.as_ref(), &offered);
    if locked.is_some() && differences.is_empty() {
        say!("{route}: {name} is up to date, with {count} tool(s)");
    } else {
        replace(&path, &text).with_context(|| format!("cannot write {name}"))?;
        say!("{route}: wrote {count} tool(s) to {name}");
        for difference in &differences {
            say!("  {}", difference.heading());
        }
    }
    written.push((path, text));
    Ok(())
}

/// Prints each route's differences, and returns whether there are none.
async fn diff_all(mut survey: Survey, as_json: bool) -> bool {
    let mut is_good = true;
    let mut entries = Vec::new();
    for index in survey.chosen.clone() {
        let outcome = differences(&mut survey, index).await;
        is_good &= outcome.as_ref().is_ok_and(Vec::is_empty);
        let route = &survey.config.route[index].path;
        let path = survey.file(index).unwrap_or_default();
        let file = path.display().to_string();
        match outcome {
            Err(error) => {
                survey.complain(index, &error);
                entries.push(json!({"route": route, "file": file, "error": format!("{error:#}")}));
            }
            Ok(changes) if as_json => {
                entries.push(json!({"route": route, "file": file, "changes": changes}));
            }
            Ok(changes) if changes.is_empty() => say!("{route}: the server matches {file}"),
            Ok(changes) => {
                say!("{route}: the server differs from {file}");
                for change in changes {
                    say!("\n{change}");
                }
            }
        }
    }
    if as_json {
        say!("{}", visible(&format!("{:#}", json!({"routes": entries}))));
    }
    is_good
}

async fn differences(survey: &mut Survey, index: usize) -> anyhow::Result<Vec<Difference>> {
    let Comparison { locked, offered } = survey.compare(index).await?;
    Ok(diff::between(locked?.as_ref(), &offered))
}

impl Survey {
    /// Loads the configuration. With `needs_file`, only routes with `tools_lock` can be chosen.
    fn new(choice: Choice, needs_file: bool) -> Result<Self, UsageError> {
        let (config, mut cx) = choice.flag.load(Purpose::Check)?;
        tools_lock::ignore_all(&mut cx);
        let routes = Routes::build(&config, &mut cx)?;
        let mut chosen = Vec::new();
        for (index, route) in
            choose_routes(config.route.iter().enumerate(), choice.route.as_deref())?
        {
            if route.tools_lock.is_some() || !needs_file {
                chosen.push(index);
            }
        }
        if chosen.is_empty() {
            return Err(UsageError::new(
                r#"there is no lock file to use: add a key such as tools_lock = "notes.tools.json" to the [[route]]"#,
            ));
        }
        Ok(Self {
            config,
            cx,
            routes,
            chosen,
            user: choice.user,
        })
    }

    fn file(&self, index: usize) -> Option<PathBuf> {
        let path = self.config.route[index].tools_lock.as_ref()?;
        Some(self.cx.path(path))
    }

    /// Reads the file of the route at `index`, and asks its server.
    async fn compare(&mut self, index: usize) -> anyhow::Result<Comparison> {
        let locked = self.file(index).map_or(Ok(None), |path| read(&path));
        let route = &self.config.route[index];
        let mut visit = catalog::capable_visit(route);
        if let Some(user) = &self.user {
            visit.token = connection_of(user, index, &self.cx).await?;
        }
        let gate = doctors_gate(&self.config, index, &mut self.cx)?;
        let upstream = &self.routes.all[index].upstream;
        let (finding, offer) = catalog::visit(upstream, route, &gate, &visit).await;
        if let Some(fix) = finding.fix {
            bail!("{}; {fix}", finding.detail);
        }
        let needs_account = route
            .upstream_token
            .as_ref()
            .is_some_and(Token::is_connection);
        let offer = match offer {
            Some(offer) if offer.is_whole => offer,
            None if needs_account && self.user.is_none() => {
                bail!("the server lists no tools without a person's account: pass --user");
            }
            _ => bail!("the server gave no whole list of tools: read its log"),
        };
        let mut offered = ToolLock::new(offer.tools, offer.instructions)?;
        // Lists differ by caller, so one user's list says nothing about the tools that it lacks.
        if self.user.is_some()
            && let Ok(Some(locked)) = &locked
        {
            let unseen = locked
                .tools()
                .filter(|tool| offered.tool(diff::name_of(tool)).is_none());
            let tools: Vec<_> = offered.tools().chain(unseen).cloned().collect();
            offered = ToolLock::new(tools, offered.instructions().map(str::to_owned))?;
        }
        Ok(Comparison { locked, offered })
    }

    fn complain(&self, index: usize, error: &anyhow::Error) {
        let route = &self.config.route[index].path;
        eprintln!("error: {route}: {}", visible(&format!("{error:#}")));
    }
}

/// Returns the credential of `user`, if the route at `index` acts with each caller's own account.
async fn connection_of(
    user: &str,
    index: usize,
    cx: &Context,
) -> anyhow::Result<Option<UpstreamToken>> {
    // An expired token has to be refreshed, which changes the store.
    let (config, mut cx) = cx.for_purpose(Purpose::Run).into_config()?;
    let Some(connector) = connector(&config, index, &mut cx)? else {
        return Ok(None);
    };
    let person = connections::person(user, &config, &mut cx).await?;
    for owner in connections::owners(&person) {
        match UpstreamToken::of_connection(&connector, owner).await {
            Err(refusal) if refusal.reason() == "not-connected" => {}
            outcome => return Ok(Some(outcome?)),
        }
    }
    bail!("{user:?} has no working connection there: `seatgate connection list` shows who has one")
}

/// Reads a lock file. Returns `None` if it does not exist, or is empty.
fn read(path: &Path) -> anyhow::Result<Option<ToolLock>> {
    if matches!(path.try_exists(), Ok(false)) {
        return Ok(None);
    }
    let text = text_of(path, read_file(path)?)?;
    if text.trim().is_empty() {
        return Ok(None);
    }
    let lock =
        ToolLock::from_json(&text).map_err(|error| anyhow!("{}: {error}", path.display()))?;
    Ok(Some(lock))
}

/// Returns the text of the file, in which a reviewer can see every character.
fn file_text(lock: &ToolLock) -> anyhow::Result<String> {
    let text = visible(&lock.to_json()).into_owned();
    if text.len() as u64 > LARGEST_FILE {
        bail!("the definitions take over 4MiB, which is more than a lock file may hold");
    }
    Ok(text)
}

/// Replaces the file in one step, so that a running gateway never reads half of it. A link is
/// followed, and the file keeps its mode.
fn replace(path: &Path, text: &str) -> std::io::Result<()> {
    let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let folder = path.parent().unwrap_or(Path::new("")).join(".");
    std::fs::create_dir_all(folder.components().as_path())?;
    let mode = path
        .metadata()
        .map_or(0o644, |old| old.permissions().mode());
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(text.as_bytes())?;
    let file = draft.as_file();
    file.set_permissions(PermissionsExt::from_mode(mode))?;
    file.sync_all()?;
    draft.persist(path)?;
    Ok(())
}
