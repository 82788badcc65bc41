//! `seatgate audit`: the lines of the trail that match, as they are read.

use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use wildmatch::WildMatch;

use crate::config::{ConfigFlag, Purpose};
use crate::error::UsageError;
use crate::operator::table::row;
use crate::operator::{in_force, journal};
use crate::trail::{self, Line, Text};

const HEADINGS: [&str; 7] = ["TIME", "REQUEST", "USER", "ROUTE", "CALL", "VERDICT", "WHY"];
const MOST_ACCOUNTS: usize = 16;
const WIDTHS: [usize; 7] = [24, 32, 16, 10, 24, 10, 0];

#[derive(clap::Args)]
pub struct Args {
    /// Audit files, or - for stdin [default: the configured one and its rotated files]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// By user id or subject, also of a token that was expired or revoked
    #[arg(long, value_name = "USER")]
    user: Option<String>,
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
    let mut out = BufWriter::with_capacity(64 << 10, std::io::stdout().lock());
    let mut is_first = true;
    let mut accounts: Vec<[String; 2]> = Vec::new();
    let gaps = trail::read(&args.files, "", |line, bytes| {
        // An account is followed through a rename.
        let is_known = accounts
            .iter()
            .any(|[source, subject]| *line.subject == **subject && *line.source == **source);
        if !is_known && let Some(user) = &args.user {
            if !line.is_about(user.trim_start_matches('@')) {
                return Ok(());
            } else if line.subject.is_some() && accounts.len() < MOST_ACCOUNTS {
                accounts.push([line.source.to_string(), line.subject.to_string()]);
            }
        }
        if !args.matches(line)
            || tool
                .as_ref()
                .is_some_and(|glob| !line.tool.get().is_some_and(|it| glob.matches(it)))
        {
            return Ok(());
        }
        if std::mem::take(&mut is_first) && !args.json {
            out.write_all(row(HEADINGS, WIDTHS).as_bytes())?;
        }
        if args.json {
            out.write_all(bytes)?;
            return Ok(out.write_all(b"\n")?);
        }
        Ok(out.write_all(describe(line).as_bytes())?)
    })?;
    out.flush()?;
    if is_first {
        eprintln!("No line matches.");
    }
    gaps.report();
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn matches(&self, line: &Line<'_>) -> bool {
        let holds = |wanted: &Option<String>, fits: &dyn Fn(&str) -> bool| {
            wanted.as_deref().is_none_or(fits)
        };
        holds(&self.verdict, &|verdict| *line.verdict == *verdict)
            && holds(&self.route, &|path| {
                line.route.trim_end_matches('/') == path.trim_end_matches('/')
            })
            && holds(&self.event, &|start| {
                line.event
                    .get()
                    .is_some_and(|event| event.starts_with(start))
            })
            && holds(&self.since, &|time| *line.time >= *time)
            && holds(&self.until, &|time| *line.time < *time)
            && holds(&self.request, &|id| {
                *line.request_id == *id.trim_end_matches(')')
            })
    }
}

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
        ("by ", &line.operator),
    ];
    let why = labelled
        .into_iter()
        .filter_map(|(label, text)| Some([label, text.get()?].concat()));
    let why: Vec<String> = why
        .chain(
            line.arguments
                .map(|arguments| arguments.get().to_owned())
                .filter(|text| text != "{}"),
        )
        .collect();
    let cells = [
        &*line.time,
        first(&[&line.request_id]),
        former
            .as_deref()
            .unwrap_or(first(&[&line.caller, &line.seat])),
        first(&[&line.route]),
        first(&[&line.tool, &line.prompt, &line.method, &line.event]),
        first(&[&line.outcome, &line.verdict]),
        &why.join("; "),
    ];
    row(cells, WIDTHS)
}

fn time(text: &str) -> Result<String, &'static str> {
    let text = text.trim();
    let now = Timestamp::now();
    let day = |ago: u64| {
        Some(
            TimeZone::UTC
                .to_datetime(now.checked_sub(Duration::from_secs(ago * 86_400)).ok()?)
                .date(),
        )
    };
    let civil = match text {
        "today" => day(0).map(DateTime::from),
        "yesterday" => day(1).map(DateTime::from),
        _ => text.parse().ok(),
    };
    let ago = || {
        now.checked_sub(humantime::parse_duration(text.trim_end_matches(" ago")).ok()?)
            .ok()
    };
    let time = text
        .parse()
        .ok()
        .or_else(|| TimeZone::UTC.to_timestamp(civil?).ok())
        .or_else(ago);
    time.map(trail::written)
        .ok_or("write a time such as 2h, yesterday, 2026-12-28 or 2026-12-28T09:00+01:00")
}
