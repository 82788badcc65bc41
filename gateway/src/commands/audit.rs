//! `seatgate audit`: prints the matching lines of the audit trail as it reads them.

use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use wildmatch::WildMatch;

use crate::config::{ConfigFlag, Purpose};
use crate::error::UsageError;
use crate::operator::table::{acting, row};
use crate::operator::{in_force, journal};
use crate::trail::{self, Line, Text};

const HEADINGS: [&str; 7] = ["TIME", "REQUEST", "USER", "ROUTE", "CALL", "VERDICT", "WHY"];
/// The most accounts of one user to follow through a rename.
const MOST_ACCOUNTS: usize = 16;
const WIDTHS: [usize; 7] = [24, 32, 16, 10, 24, 10, 0];

/// The arguments of `seatgate audit`.
#[derive(clap::Args)]
pub struct Args {
    /// Audit files, or - for stdin [default: the configured one and its rotated files]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// By user id or subject, also their seats, and a token that was expired or revoked
    #[arg(long, value_name = "USER")]
    user: Option<String>,
    /// An agent with its sub-agents, such as ci or 'ci/review-*', or the id of one agent's token
    #[arg(long, value_name = "AGENT", allow_hyphen_values = true)]
    actor: Option<String>,
    /// A name or a glob
    #[arg(long, value_name = "TOOL")]
    tool: Option<String>,
    /// Only these lines
    #[arg(long, value_parser = ["allow", "deny", "report", "abandoned"])]
    verdict: Option<String>,
    /// Only this route's
    #[arg(long, value_name = "PATH")]
    route: Option<String>,
    /// Only events whose name begins so, such as outcome, seat or user-block
    #[arg(long, value_name = "NAME")]
    event: Option<String>,
    /// Such as 2h, yesterday, 2026-12-28 or 2026-12-28T09:00+01:00. Without an offset it is UTC
    #[arg(long, value_name = "TIME", value_parser = time)]
    since: Option<String>,
    /// Only what came before
    #[arg(long, value_name = "TIME", value_parser = time)]
    until: Option<String>,
    /// The id that a refusal ends with
    #[arg(long, value_name = "ID")]
    request: Option<String>,
    /// Print the lines as they are
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    config: ConfigFlag,
}

/// Runs `seatgate audit`.
///
/// # Errors
///
/// Fails if there is no audit file, or one cannot be read.
pub async fn run(mut args: Args) -> anyhow::Result<ExitCode> {
    if args.files.is_empty() {
        let (config, cx) = in_force::load(&args.config, Purpose::Check).await?;
        args.files = journal::files(&config, &cx);
        if args.files.is_empty() {
            let fix = "name a file, or pipe a trail in and pass -, as in `kubectl logs POD | seatgate audit -`";
            return Err(UsageError::new(format!(
                "{} has no audit file, or none yet: {fix}",
                cx.name()
            ))
            .into());
        }
    }
    let tool = args.tool.as_deref().map(WildMatch::new);
    let actor = args.actor.as_deref().map(ActorFilter::new);
    let mut out = BufWriter::with_capacity(64 << 10, std::io::stdout().lock());
    let mut user = args.user.as_deref().map(UserFilter::new);
    let mut has_printed = false;
    let mut period = Period::default();
    let gaps = trail::read(&args.files, "", |line, bytes| {
        period.include(&line.time);
        // This filter comes first, because it learns from lines that the others leave out.
        if let Some(user) = &mut user
            && !user.matches(line)
        {
            return Ok(());
        }
        if let Some(glob) = &tool
            && !line.tool.get().is_some_and(|name| glob.matches(name))
        {
            return Ok(());
        }
        if actor.as_ref().is_some_and(|actor| !actor.matches(line)) {
            return Ok(());
        }
        if !args.matches(line) {
            return Ok(());
        }
        if args.json {
            out.write_all(bytes)?;
            out.write_all(b"\n")?;
        } else {
            if !has_printed {
                out.write_all(row(HEADINGS, WIDTHS).as_bytes())?;
            }
            out.write_all(describe(line).as_bytes())?;
        }
        has_printed = true;
        Ok(())
    })?;
    out.flush()?;
    if !has_printed {
        eprintln!("No line matches.");
    }
    // A log that was rotated has lost its older lines, and nothing in it says so.
    let is_piped = args.files.iter().any(|file| file.as_os_str() == "-");
    let asks_for_earlier = args.since.is_some_and(|since| since < period.first);
    if !has_printed || is_piped || asks_for_earlier {
        period.report(is_piped);
    }
    gaps.report();
    Ok(ExitCode::SUCCESS)
}

/// The time that the lines which were read cover. The logs of several replicas are in no order.
#[derive(Default)]
struct Period {
    lines: u64,
    first: String,
    last: String,
}

impl Period {
    fn include(&mut self, time: &str) {
        self.lines += 1;
        if time.is_empty() {
            return;
        }
        if self.first.is_empty() || time < self.first.as_str() {
            time.clone_into(&mut self.first);
        }
        if time > self.last.as_str() {
            time.clone_into(&mut self.last);
        }
    }

    fn report(&self, is_piped: bool) {
        let lines = self.lines;
        if self.first.is_empty() {
            eprintln!("Read {lines} audit line(s).");
        } else {
            let first = self.first.escape_debug();
            let last = self.last.escape_debug();
            eprintln!("Read {lines} audit line(s), from {first} to {last}.");
        }
        if is_piped {
            eprintln!(
                "A container's log begins at its last rotation or restart. To keep older lines, \
                 set audit.path to a file on a volume."
            );
        }
    }
}

/// The filter of `--user`. Once it has seen one of the user's accounts, it follows that through a rename.
struct UserFilter<'a> {
    user: &'a str,
    /// The source and subject of each account that was seen.
    accounts: Vec<(String, String)>,
}

impl<'a> UserFilter<'a> {
    fn new(user: &'a str) -> Self {
        Self {
            user: user.trim_start_matches('@'),
            accounts: Vec::new(),
        }
    }

    fn matches(&mut self, line: &Line<'_>) -> bool {
        for (source, subject) in &self.accounts {
            if *line.source == **source && *line.subject == **subject {
                return true;
            }
        }
        if !line.is_about(self.user) {
            return false;
        }
        // An owner's seat has an account of its own, which may pass to another owner.
        let is_of_their_seat = line.owner.eq_ignore_ascii_case(self.user);
        if line.subject.is_some() && !is_of_their_seat && self.accounts.len() < MOST_ACCOUNTS {
            self.accounts
                .push((line.source.to_string(), line.subject.to_string()));
        }
        true
    }
}

/// The filter of `--actor`.
struct ActorFilter<'a> {
    text: &'a str,
    glob: WildMatch,
}

impl<'a> ActorFilter<'a> {
    fn new(text: &'a str) -> Self {
        Self {
            text,
            glob: WildMatch::new(text),
        }
    }

    /// Whether the line's chain of agents, or a beginning of it, matches.
    fn matches(&self, line: &Line<'_>) -> bool {
        let Some(chain) = line.acting_agent() else {
            return false;
        };
        let mut ancestors = chain.match_indices('/').map(|(end, _)| &chain[..end]);
        line.actor_id.get() == Some(self.text)
            || self.glob.matches(chain)
            || ancestors.any(|name| self.glob.matches(name))
    }
}

impl Args {
    /// Whether `line` passes every filter but `--user`, `--actor` and `--tool`.
    fn matches(&self, line: &Line<'_>) -> bool {
        if let Some(verdict) = &self.verdict
            && *line.verdict != **verdict
        {
            return false;
        }
        if let Some(path) = &self.route
            && line.route.trim_end_matches('/') != path.trim_end_matches('/')
        {
            return false;
        }
        if let Some(start) = &self.event
            && !(line.event.is_some() && line.event.starts_with(start))
        {
            return false;
        }
        if let Some(since) = &self.since
            && *line.time < **since
        {
            return false;
        }
        if let Some(until) = &self.until
            && *line.time >= **until
        {
            return false;
        }
        // A refusal has its id in parentheses, and people copy the closing one with it.
        if let Some(id) = &self.request
            && *line.request_id != *id.trim_end_matches(')')
        {
            return false;
        }
        true
    }
}

/// Formats `line` as a row under [`HEADINGS`].
fn describe(line: &Line<'_>) -> String {
    fn first<'a>(texts: &[&'a Text<'_>]) -> &'a str {
        texts.iter().find_map(|text| text.get()).unwrap_or("-")
    }
    let former = line
        .token_of
        .as_ref()
        .map(|holder| format!("({})", &*holder.user));
    let labelled = [
        ("", &line.reason),
        ("rule ", &line.rule),
        ("", &line.cause),
        ("approval ", &line.approval),
        ("by ", &line.approver),
        ("by ", &line.operator),
    ];
    let mut why = Vec::new();
    // The tool takes the column in which an event is otherwise named.
    if line.tool.is_some() {
        why.extend(line.event.get().map(str::to_owned));
    }
    for (label, text) in labelled {
        if let Some(text) = text.get() {
            why.push(format!("{label}{text}"));
        }
    }
    if let Some(arguments) = line.arguments
        && arguments.get() != "{}"
    {
        why.push(arguments.get().to_owned());
    }
    let user = former
        .as_deref()
        .unwrap_or(first(&[&line.caller, &line.seat]));
    let user = acting(user, line.acting_agent());
    let cells = [
        &*line.time,
        first(&[&line.request_id]),
        &user,
        first(&[&line.route]),
        first(&[&line.tool, &line.prompt, &line.method, &line.event]),
        first(&[&line.outcome, &line.verdict]),
        &why.join("; "),
    ];
    row(cells, WIDTHS)
}

/// Parses the value of `--since` or `--until` into the form that audit lines have.
fn time(text: &str) -> Result<String, &'static str> {
    match parse_time(text.trim(), Timestamp::now()) {
        Some(time) => Ok(trail::written(time)),
        None => Err("write a time such as 2h, yesterday, 2026-12-28 or 2026-12-28T09:00+01:00"),
    }
}

fn parse_time(text: &str, now: Timestamp) -> Option<Timestamp> {
    if let Ok(time) = text.parse() {
        return Some(time);
    }
    let today = TimeZone::UTC.to_datetime(now).date();
    let civil: Option<DateTime> = match text {
        "today" => Some(today.into()),
        "yesterday" => Some(today.yesterday().ok()?.into()),
        _ => text.parse().ok(),
    };
    if let Some(civil) = civil {
        return TimeZone::UTC.to_timestamp(civil).ok();
    }
    let ago = humantime::parse_duration(text.trim_end_matches(" ago")).ok()?;
    now.checked_sub(ago).ok()
}
