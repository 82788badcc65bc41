//! Why a server was stopped, for its callers, the log and the metrics.

use seatgate::Refusal;

/// The reason for which a process or an SSE connection ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopCause {
    /// It had no call for the route's `idle` time.
    Idle,
    /// It was idle, and `max` or `max_per_caller` left no room for another.
    ProcessLimit,
    /// It was idle, and `limits.process_memory` was reached.
    MemoryLimit,
    /// It ran a call, but `limits.process_memory` was exceeded and no idle process was left to stop.
    OutOfMemory,
    /// It served one session, which has ended.
    SessionEnded,
    /// A token that it served has expired or was revoked.
    CredentialEnded,
    /// Its route, its caller's groups or their upstream token changed.
    Replaced,
    /// It exited, or closed its connection, by itself.
    Crashed,
    /// It never answered its first request.
    StartFailed,
    /// It sent a message that was too large, or did not finish one.
    InvalidOutput,
}

/// How a server ended.
#[derive(Clone, Debug)]
pub struct Ending {
    pub cause: StopCause,
    /// What the server's open calls are told.
    pub refusal: Refusal,
    /// What happened, in words for the operator.
    pub detail: String,
    /// What the operator can do about it, if that is known.
    pub fix: Option<String>,
}

impl StopCause {
    pub const ALL: [Self; 10] = [
        Self::Idle,
        Self::ProcessLimit,
        Self::MemoryLimit,
        Self::OutOfMemory,
        Self::SessionEnded,
        Self::CredentialEnded,
        Self::Replaced,
        Self::Crashed,
        Self::StartFailed,
        Self::InvalidOutput,
    ];

    /// Returns the value of `cause` in the log and the metrics.
    pub fn label(self) -> &'static str {
        self.words().0
    }

    /// Whether the operator should look into an end for this cause.
    pub fn is_failure(self) -> bool {
        matches!(
            self,
            Self::OutOfMemory | Self::Crashed | Self::StartFailed | Self::InvalidOutput
        )
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Idle => ("idle", "it was idle"),
            Self::ProcessLimit => (
                "process-limit",
                "it was idle, and the process limit was reached",
            ),
            Self::MemoryLimit => (
                "memory-limit",
                "it was idle, and limits.process_memory was reached",
            ),
            Self::OutOfMemory => (
                "out-of-memory",
                "limits.process_memory was exceeded, and no idle process was left to stop",
            ),
            Self::SessionEnded => ("session-ended", "its session has ended"),
            Self::CredentialEnded => ("credential-ended", "a token that it served has ended"),
            Self::Replaced => (
                "replaced",
                "its route, or its caller's groups, scopes or upstream token changed",
            ),
            Self::Crashed => ("crashed", "it closed the connection"),
            Self::StartFailed => ("start-failed", "it did not start"),
            Self::InvalidOutput => ("invalid-output", "it sent a message that cannot be read"),
        }
    }
}

impl Ending {
    /// Replaces the usual words for the cause.
    #[must_use]
    pub fn because(mut self, detail: impl Into<String>) -> Self {
        self.detail = detail.into();
        self
    }

    /// Replaces what the open calls are told.
    #[must_use]
    pub fn refusing(mut self, refusal: Refusal) -> Self {
        self.refusal = refusal;
        self
    }

    /// Adds advice for the operator.
    #[must_use]
    pub fn fix(mut self, fix: impl Into<String>) -> Self {
        self.fix = Some(fix.into());
        self
    }
}

impl From<StopCause> for Ending {
    fn from(cause: StopCause) -> Self {
        let refusal = match cause {
            StopCause::CredentialEnded => Refusal::CallInterrupted,
            StopCause::StartFailed => Refusal::UpstreamNotStarted,
            StopCause::InvalidOutput => Refusal::UpstreamInvalid,
            _ => Refusal::UpstreamUnavailable,
        };
        Self {
            cause,
            refusal,
            detail: cause.words().1.to_owned(),
            fix: None,
        }
    }
}
