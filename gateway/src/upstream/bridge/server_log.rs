//! Logs what a process writes beside its messages, within a rate limit, and remembers its last lines.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::ending::Ending;
use super::redact::{redact, with_their_lines};
use crate::upstream::stdio::Program;

const LONGEST_LINE: usize = 2048;
/// The most lines of one process that are logged in each [`PERIOD`].
const MOST_LINES: u32 = 200;
const PERIOD: Duration = Duration::from_secs(10);
/// How many lines are remembered. Node.js ends a stack trace with its version, so the cause is not the very last.
const REMEMBERED_LINES: usize = 24;

/// The log of one process.
pub struct ServerLog<'a> {
    program: &'a Program,
    route: &'a str,
    user: &'a str,
    secrets: Vec<&'a str>,
    state: Mutex<State>,
}

struct State {
    period_start: Instant,
    lines_in_period: u32,
    last_lines: VecDeque<String>,
}

impl<'a> ServerLog<'a> {
    pub fn new(program: &'a Program, route: &'a str, user: &'a str, secrets: &[&'a str]) -> Self {
        let state = State {
            period_start: Instant::now(),
            lines_in_period: 0,
            last_lines: VecDeque::new(),
        };
        Self {
            program,
            route,
            user,
            secrets: with_their_lines(secrets),
            state: Mutex::new(state),
        }
    }

    /// Logs `line`, which the process wrote to `stream`, without its secrets.
    pub fn write(&self, stream: &str, line: &str) {
        let line = redact(line.into(), self.secrets.iter().copied());
        let line = line.trim_end();
        if line.is_empty() {
            return;
        }
        let line = &line[..line.floor_char_boundary(LONGEST_LINE)];

        let mut state = self.state.lock();
        if state.last_lines.len() >= REMEMBERED_LINES {
            state.last_lines.pop_front();
        }
        state.last_lines.push_back(line.to_owned());
        if state.period_start.elapsed() >= PERIOD {
            state.period_start = Instant::now();
            state.lines_in_period = 0;
        }
        state.lines_in_period = state.lines_in_period.saturating_add(1);

        let Self { route, user, .. } = *self;
        let upstream = &self.program.name;
        if state.lines_in_period <= MOST_LINES {
            let fix = self.program.hint(line);
            tracing::info!(route, upstream, user, stream, line, fix, "a server wrote");
        } else if state.lines_in_period == MOST_LINES + 1 {
            tracing::warn!(
                route,
                upstream,
                user,
                "a server writes too much, so its lines are left out for up to 10 s"
            );
        }
    }

    /// Adds to `ending` the last line that the process wrote, and any setting that its last lines point to.
    pub fn explain(&self, mut ending: Ending) -> Ending {
        let state = self.state.lock();
        let Some(last) = state.last_lines.back() else {
            return ending;
        };
        // Debug formatting escapes control characters, since `doctor` prints this to a terminal.
        ending.detail += &format!(", and its last line was {last:?}");
        let names_error =
            |line: &&String| line.contains("Error") && !line.starts_with(char::is_whitespace);
        if let Some(error) = state.last_lines.iter().rev().find(names_error)
            && error != last
        {
            ending.detail += &format!(", after {error:?}");
        }
        if let Some(fix) = state
            .last_lines
            .iter()
            .rev()
            .find_map(|line| self.program.hint(line))
        {
            ending.fix = Some(fix);
        }
        ending
    }
}
