//! A token that came by another way, such as with a job from a queue.

use seatgate::{Gate, Refusal};

/// Runs `job`, and then waits for more work, for as long as `token` stays good.
pub async fn run_job(gate: &Gate, token: &str, job: impl AsyncFnOnce()) -> Result<String, Refusal> {
    // For one decision, `gate.authenticate(token)` is enough.
    let watch = gate.watch(token).await?;
    let user = watch.identity().user_id().to_owned();
    let work = async {
        job().await;
        std::future::pending().await
    };
    let cause = tokio::select! {
        cause = watch.ended() => cause,
        () = work => "done",
    };
    Ok(format!("the job of {user} ended: {cause}"))
}
