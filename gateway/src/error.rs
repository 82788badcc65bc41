//! The error that sets the exit status.

/// Bad configuration or usage, which ends the program with status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UsageError(String);

impl UsageError {
    pub fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }
}

/// Returns the text of `error` followed by its causes, without repeating a cause that the text already includes.
///
/// The library's errors name their innermost cause in their own text, and return it from `source()` as well.
pub fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    let root = seatgate::util::root_cause(error).to_string();
    let mut text = error.to_string();
    let mut next = error.source();
    while let Some(cause) = next
        && !text.contains(&root)
    {
        text = format!("{text}: {cause}");
        next = cause.source();
    }
    text
}
