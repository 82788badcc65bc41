//! The call that a stream or a task stems from, in a form short enough to travel inside its id.

use std::sync::Arc;

use super::action::Target;
use crate::mcp::message::Message;
use crate::mcp::method::{self, TargetKind};

const LONGEST_NAME: usize = 256;
const TOO_LONG: &str = "?";

/// A letter for the kind of target, then its name. Empty for a call that names none. Ids hold this text, so
/// it must not change.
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

    /// Whether `allows` holds for what the call named. What was too long to keep is allowed by nothing.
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
