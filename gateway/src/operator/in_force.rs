//! Loads the configuration that is in force, which is not the one on disk while a running gateway refuses that.
//!
//! An urgent command, such as `user block`, must reach the stores that the gateway really uses, and must not wait
//! for someone to repair a typo.

use crate::config::{Config, ConfigFlag, Context, Purpose};
use crate::control::{self, RunningConfig};
use crate::error::UsageError;

/// Loads the configuration from disk. If that one is bad, or a gateway that runs here has refused it, this loads
/// that gateway's configuration instead and says so on stderr.
///
/// # Errors
///
/// Fails if the file is bad and no gateway can be asked.
pub async fn load(flag: &ConfigFlag, purpose: Purpose) -> Result<(Config, Context), UsageError> {
    let Some(file) = flag.file() else {
        return flag.load(purpose);
    };
    let on_disk = flag.load(Purpose::Check);
    let running = control::ask_for_config(&flag.identity()?, &file).await;
    let (running, fault) = match (running, on_disk) {
        (Ok(Some(running)), Err(error)) => (running, error.to_string()),
        (Ok(Some(running)), Ok((_, cx))) => match refusal(&running, &cx) {
            Some(fault) => (running, fault),
            None => return cx.for_purpose(purpose).into_config(),
        },
        (Ok(None) | Err(_), Ok((_, cx))) => return cx.for_purpose(purpose).into_config(),
        (Ok(None), Err(error)) => return Err(error),
        (Err(cause), Err(error)) => {
            let note = "The running gateway's settings cannot stand in";
            return Err(UsageError::new(format!("{error}\n{note}: {cause}")));
        }
    };
    eprintln!(
        "warning: using the running gateway's settings, because the file is not in force: {fault}"
    );
    Context::of_text(file, running.text, purpose).into_config()
}

/// Returns why the gateway runs with another text than the one on disk, if it has refused a reload.
fn refusal(running: &RunningConfig, on_disk: &Context) -> Option<String> {
    if running.text == on_disk.source() {
        return None;
    }
    running.reload_error.clone()
}
