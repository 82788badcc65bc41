//! Remembers how a server has differed from its lock, and tells the operator once.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::identity::Identity;

/// How long a difference is remembered after it was last seen.
const MEMORY: Duration = Duration::from_secs(15 * 60);
/// The most new tools that are remembered and reported. The lock itself bounds the changed ones.
const MOST_NEW_TOOLS: usize = 1024;
/// The most bytes of a tool's name that are reported.
const LONGEST_NAME: usize = 256;

/// A difference between a server and its [`ToolLock`](crate::ToolLock).
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct ToolChange {
    /// What differs.
    pub kind: ToolChangeKind,
    /// The tool's name as the server wrote it, cut to 256 bytes. It is empty for the instructions.
    pub tool: String,
}

/// What a [`ToolChange`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum ToolChangeKind {
    /// A tool that the lock does not have.
    New,
    /// A tool whose definition is not the locked one.
    Changed,
    /// The server's instructions.
    Instructions,
}

type Report = Box<dyn Fn(&ToolChange, &Identity) + Send + Sync>;

#[derive(Default)]
pub(super) struct Changes {
    last_seen: Mutex<BTreeMap<ToolChange, Instant>>,
    report: Option<Report>,
}

impl ToolChangeKind {
    /// Returns `new`, `changed` or `instructions`.
    pub fn name(self) -> &'static str {
        match self {
            Self::New => "new",
            Self::Changed => "changed",
            Self::Instructions => "instructions",
        }
    }
}

impl fmt::Display for ToolChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            ToolChangeKind::New => write!(f, "{:?} is new", self.tool),
            ToolChangeKind::Changed => write!(f, "{:?} has changed", self.tool),
            ToolChangeKind::Instructions => f.write_str("the instructions have changed"),
        }
    }
}

impl Changes {
    pub fn reported_to(report: impl Fn(&ToolChange, &Identity) + Send + Sync + 'static) -> Self {
        Self {
            last_seen: Mutex::default(),
            report: Some(Box::new(report)),
        }
    }

    /// Notes a difference in a reply to `caller`. If it was not known, this reports it and returns
    /// true.
    pub fn note(&self, kind: ToolChangeKind, tool: &str, caller: &Identity) -> bool {
        let change = ToolChange {
            kind,
            tool: tool[..tool.floor_char_boundary(LONGEST_NAME)].to_owned(),
        };
        {
            let mut last_seen = self.last_seen.lock();
            if let Some(time) = last_seen.get_mut(&change) {
                if std::mem::replace(time, Instant::now()).elapsed() < MEMORY {
                    return false;
                }
            } else if kind == ToolChangeKind::New && last_seen.len() >= MOST_NEW_TOOLS {
                // Looking at one entry keeps a list of very many new tools cheap.
                match last_seen.first_entry() {
                    Some(first) if first.get().elapsed() >= MEMORY => first.remove(),
                    _ => return false,
                };
            }
            last_seen.insert(change.clone(), Instant::now());
        }
        tracing::warn!(
            %change,
            fix = "review it with `seatgate tools diff`, and accept it with `seatgate tools lock`",
            "withheld what differs from the tool lock"
        );
        if let Some(report) = &self.report {
            report(&change, caller);
        }
        true
    }

    pub fn recent(&self) -> Vec<ToolChange> {
        let mut last_seen = self.last_seen.lock();
        last_seen.retain(|_, time| time.elapsed() < MEMORY);
        last_seen.keys().cloned().collect()
    }
}
