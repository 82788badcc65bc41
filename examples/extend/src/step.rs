//! A custom step, which refuses callers without a plan and tells the handler the plan of the
//! others.

use std::collections::HashMap;

use seatgate::{Refusal, Step, StepRequest};

#[derive(Clone, Copy)]
pub struct Plan(pub &'static str);

/// The plan that each user pays for.
pub struct Plans(pub HashMap<&'static str, Plan>);

impl Step for Plans {
    async fn run(&self, request: StepRequest<'_>) -> Result<(), Refusal> {
        let no_plan = Refusal::Denied("You have no plan. Choose one on the billing page.".into());
        let plan = self.0.get(request.caller.user_id()).ok_or(no_plan)?;
        request.head.extensions.insert(*plan);
        Ok(())
    }
}
