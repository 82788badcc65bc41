//! Checks a token that did not come over HTTP, such as one that came with a job from a queue.

use seatgate::{Gate, Refusal};

/// Runs `job` for the holder of `token`, and drops it if they lose access.
pub async fn run_job(
    gate: &Gate,
    token: &str,
    job: impl Future<Output = ()>,
) -> Result<String, Refusal> {
    // For one decision, `gate.authenticate(token)` is enough.
    let watch = gate.watch(token).await?;
    let user = watch.identity().user_id().to_owned();
    let outcome = tokio::select! {
        cause = watch.ended() => cause,
        () = job => "done",
    };
    Ok(format!("the job of {user} ended: {outcome}"))
}
