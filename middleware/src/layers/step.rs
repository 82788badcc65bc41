//! A step of the library user's own.

use http::Request;
use http::request::Parts;

use crate::identity::Identity;
use crate::identity::token::Token;
use crate::mcp::message::Message;
use crate::mcp::refusal::Refusal;
use crate::stage::{Call, Next, Stage, StageResult};

/// A check of your own inside a [`Gate`](crate::Gate), added with [`GateBuilder::step`](crate::GateBuilder::step).
///
/// It runs once for each request that is about to be forwarded: not for `whoami`, nor again for an open stream.
pub trait Step: Send + Sync + 'static {
    /// `Ok` lets the request go on. An error is what the caller is told, and the service never sees the request.
    fn run(&self, request: StepRequest<'_>) -> impl Future<Output = Result<(), Refusal>> + Send;
}

/// What a [`Step`] sees of a request.
#[derive(Debug)]
#[non_exhaustive]
pub struct StepRequest<'a> {
    /// The verified caller.
    pub caller: &'a Identity,
    /// The token that proved them.
    pub token: &'a Token,
    /// `None` for a GET or DELETE.
    pub message: Option<&'a Message>,
    /// Headers and extensions for the service. The stamp follows, so an identity header does not get through.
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
