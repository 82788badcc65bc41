//! Tries the application's id and secret at the provider.

use super::Application;
use crate::base::status::Finding;
use crate::outbound::lookup::Failure;
use crate::sign_in::keys::digest;

impl Application {
    /// Checks the application's id and secret for `doctor`, by redeeming a made-up code. A provider
    /// complains about the code only after it has accepted the application.
    pub async fn diagnose(&self) -> Finding {
        let register = format!("its redirect URI must be {}", self.callback);
        match self.redeem("seatgate-doctor", &digest("")).await {
            Err(Failure::Outage(outage)) => Finding::fail(
                "sign-in",
                format!("{}; {register}", outage.cause),
                outage.fix,
            ),
            _ => Finding::pass(
                "sign-in",
                format!(
                    "the provider takes the application {:?}; {register}",
                    self.credentials.id
                ),
            ),
        }
    }

    /// Returns whether the provider accepts the application, by the same test as
    /// [`diagnose`](Self::diagnose). It is false in an outage.
    pub async fn is_accepted(&self) -> bool {
        let outcome = self.redeem("seatgate-probe", &digest("")).await;
        matches!(outcome, Err(Failure::Rejected(_)))
    }
}
