//! A custom policy, and how to choose between two policies at run time.

use seatgate::{
    Action, BoxPolicy, ConfigError, Decision, Identity, Policy, Refusal, Rule, Rules, Target,
};

pub fn choose(read_only: bool) -> Result<BoxPolicy, ConfigError> {
    if read_only {
        return Ok(BoxPolicy::new(ReadOnly));
    }
    let no_drops = Rule::deny().tools(["drop_*"])?.named("no-drops");
    Ok(BoxPolicy::new(Rules::new([Rule::allow(), no_drops])))
}

/// Lets everyone call the `get_*` tools, and editors call all.
pub struct ReadOnly;

impl Policy for ReadOnly {
    async fn decide(&self, caller: &Identity, action: &Action<'_>) -> Result<Decision, Refusal> {
        Ok(if self.lists(caller, action.target()) {
            Decision::allow()
        } else {
            Decision::deny()
                .by("read-only")
                .because("only editors may write")
        })
    }

    fn lists(&self, caller: &Identity, target: Target<'_>) -> bool {
        target.name().starts_with("get_") || caller.groups().iter().any(|group| group == "editors")
    }
}
