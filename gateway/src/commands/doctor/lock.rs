//! Compares what a route's upstream offers with the route's lock.

use seatgate::{Finding, ToolLock};

use super::Outcome;
use crate::operator::health::{REVIEW_THE_LOCK, some_of};
use crate::upstream::Offer;

const CHECK: &str = "tool lock";

/// Reports what `lock` withholds of `offer`, which is `None` if the upstream gave no list.
pub(super) fn compare(lock: &ToolLock, offer: Option<&Offer>) -> Outcome {
    let Some(offer) = offer else {
        let why = "the upstream gave no list: try `seatgate tools diff --user USER`";
        return Outcome::Skipped(CHECK, why.to_owned());
    };
    let mut changes = Vec::new();
    for tool in offer.tools.iter().filter(|tool| !lock.admits(tool)) {
        let name = tool["name"].as_str().unwrap_or_default();
        changes.push(match lock.tool(name) {
            Some(_) => format!("{name:?} has changed"),
            None => format!("{name:?} is new"),
        });
    }
    let instructions = offer.instructions.as_deref().unwrap_or_default();
    if !instructions.is_empty() && Some(instructions) != lock.instructions() {
        changes.push("the instructions have changed".to_owned());
    }
    Outcome::Found(if changes.is_empty() {
        let count = offer.tools.len();
        Finding::pass(CHECK, format!("it has all {count} that the upstream lists"))
    } else {
        let detail = format!("it withholds what differs: {}", some_of(&changes));
        Finding::fail(CHECK, detail, REVIEW_THE_LOCK)
    })
}
