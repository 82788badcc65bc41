//! The [`Step`] trait, with which a user of the library adds a check to a gate.

use http::Request;
use http::request::Parts;

use crate::identity::Identity;
use crate::identity::token::Token;
use crate::mcp::message::Message;
use crate::mcp::refusal::Refusal;
use crate::stage::{Call, Next, Stage, StageResult};

/// A check of your own inside a [`Gate`](crate::Gate), added with
/// [`GateBuilder::step`](crate::GateBuilder::step).
///
/// It runs once for each request that is about to be forwarded: not for `whoami`, nor again for an
/// open stream.
pub trait Step: Send + Sync + 'static {
    /// Checks one request, and may add headers or extensions to it.
    ///
    /// # Errors
    ///
    /// An error refuses the request. The caller gets that refusal, and the service never sees the
    /// request.
    fn run(&self, request: StepRequest<'_>) -> impl Future<Output = Result<(), Refusal>> + Send;
}

/// What a [`Step`] sees of a request.
#[derive(Debug)]
#[non_exhaustive]
pub struct StepRequest<'a> {
    /// The verified caller.
    pub caller: &'a Identity,
    /// The token that the caller sent.
    pub token: &'a Token,
    /// The request's message, or `None` for a GET or DELETE.
    pub message: Option<&'a Message>,
    /// The headers and extensions that the service will get. The stamp comes later, and removes any
    /// identity header that a step adds.
    pub head: &'a mut Parts,
}

pub(crate) struct StepStage<T>(pub T);

impl<T: Step> Stage for StepStage<T> {
    const NAME: &'static str = "step";

    async fn run(&self, call: &mut Call, next: Next<'_>) -> StageResult {
        let (mut head, body) = std::mem::take(&mut call.request).into_parts();
        let caller = call.identity()?;
        let token = call.token.as_deref().ok_or(Refusal::Misconfigured)?;
        let request = StepRequest {
            caller,
            token,
            message: call.message.as_ref(),
            head: &mut head,
        };
        self.0.run(request).await?;
        call.request = Request::from_parts(head, body);
        next.run(call).await
    }
}
