//! Records which call started a stream or a task, briefly enough to travel inside its id. Rules can
//! then judge a later resumption.

use std::sync::Arc;

use super::action::Target;
use crate::mcp::message::Message;
use crate::mcp::method::{self, TargetKind};

const LONGEST_NAME: usize = 256;
const TOO_LONG: &str = "?";

/// A letter for the kind of target, then its name, such as `tquery` for the tool `query`. It is
/// empty for a call without a target. Issued ids contain this text, so the format must not change.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct StartedBy(pub Arc<str>);

impl StartedBy {
    pub fn of(message: &Message) -> Self {
        let kind = match message.method().map(method::names) {
            Some(TargetKind::Tool) => "t",
            Some(TargetKind::Prompt) => "p",
            Some(TargetKind::Resource) => "r",
            _ => return Self::default(),
        };
        match message.tool().or(message.name()) {
            Some(name) if name.len() <= LONGEST_NAME => Self([kind, name].concat().into()),
            Some(_) => Self(TOO_LONG.into()),
            None => Self::default(),
        }
    }

    /// Returns whether `allows` accepts the target of the call. A name that was too long to record
    /// is never allowed.
    pub fn is_allowed(&self, allows: impl FnOnce(Target<'_>) -> bool) -> bool {
        match self.0.split_at_checked(1) {
            None => self.0.is_empty(),
            Some(("t", name)) => allows(Target::Tool(name)),
            Some(("p", name)) => allows(Target::Prompt(name)),
            Some(("r", uri)) => allows(Target::Resource(uri)),
            Some(_) => false,
        }
    }
}
