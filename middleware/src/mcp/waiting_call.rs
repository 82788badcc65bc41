//! What a caller is told about a call that waits for approval.

/// A call that was recorded for approval. See
/// [`Refusal::ApprovalRequired`](crate::Refusal::ApprovalRequired).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WaitingCall {
    /// The id of the request. It carries no authority.
    pub id: String,
    /// The page on which an approver decides, if there is one.
    pub url: Option<String>,
    /// Who has yet to allow the call, in words.
    pub approvers: String,
    /// When the request expires, in RFC 3339 form.
    pub expires_at: String,
}

/// Returns the text of the refusal. Models read it, so it says exactly what to do next.
pub(super) fn advice(call: Option<&WaitingCall>) -> String {
    let Some(WaitingCall {
        id,
        url,
        approvers,
        expires_at,
    }) = call
    else {
        return "This call needs a person's approval, and this server could not ask for it. \
                It was not run. Tell the operator."
            .to_owned();
    };
    let how = match url {
        Some(url) => format!("Give your user this link, at which an approver decides: {url}"),
        None => {
            format!("Tell your user that the operator decides, with: seatgate approval allow {id}")
        }
    };
    format!(
        "This call was not run, because it needs the approval of {approvers}.\n{how}\n\
         Once it is approved, repeat the call with exactly the same arguments, before {expires_at}. \
         It will then run once. Do not try to get the same effect in another way."
    )
}
