//! The machinery behind every layer. A [`Stage`] holds one layer's logic, and [`Guarded`] runs a
//! list of stages as a tower service.

pub(crate) mod abort;
pub(crate) mod audit_slot;
pub(crate) mod connection;
pub(crate) mod inspect;
pub(crate) mod interruption;
pub(crate) mod order;
pub(crate) mod read;

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::header::WWW_AUTHENTICATE;
use http::{HeaderValue, Method, Request, Response, StatusCode};
use tokio::sync::SetOnce;
use tower::Service;

use self::audit_slot::AuditSlot;
use self::connection::ClientConnection;
use self::interruption::Interruption;
use self::order::LayerSet;
use crate::base::body::{Body, BoxError};
use crate::base::share::Holder;
use crate::base::trace::step;
use crate::identity::Identity;
use crate::identity::token::Token;
use crate::mcp::challenge::Challenge;
use crate::mcp::message::Message;
use crate::mcp::method::LISTEN;
use crate::mcp::refusal::Refusal;
use crate::policy::Decision;
use crate::policy::started_by::StartedBy;

/// The service that a [`Gate`](crate::Gate), or any other layer of this crate, wraps around `S`.
///
/// It accepts any request body, and gives `S` a [`Body`]. A refused request gets a response, so its
/// only errors are those of `S`.
#[derive(Clone)]
pub struct Guarded<S> {
    stages: Arc<[AnyStage]>,
    /// The layers that the stages stand for.
    layers: LayerSet,
    inner: S,
}

impl<S, In, Out> Service<Request<In>> for Guarded<S>
where
    S: Service<Request<Body>, Response = Response<Out>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Send + 'static,
    In: http_body::Body<Data = Bytes> + Send + 'static,
    In::Error: Into<BoxError>,
    Out: http_body::Body<Data = Bytes> + Send + 'static,
    Out::Error: Into<BoxError>,
{
    type Response = Response<Body>;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<Response<Body>, S::Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        // The service that was polled ready goes into the future; its clone stays behind.
        let clone = self.inner.clone();
        let mut inner = ReadyService {
            service: std::mem::replace(&mut self.inner, clone),
            is_ready: true,
            error: None,
        };
        let stages = Arc::clone(&self.stages);
        let mut call = Call::new(request.map(Body::new));
        let order = call.passed.pass(self.layers);
        Box::pin(async move {
            let next = Next {
                stages: &stages,
                inner: &mut inner,
            };
            let outcome = match order {
                Ok(()) => next.run(&mut call).await,
                Err(refusal) => Err(refusal),
            };
            match inner.error {
                Some(error) => Err(error),
                None => Ok(call.respond(outcome)),
            }
        })
    }
}

impl<S> fmt::Debug for Guarded<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.stages.iter().map(|stage| stage.name()))
            .finish()
    }
}

impl<S> Guarded<S> {
    pub(crate) fn new(stages: impl Into<Arc<[AnyStage]>>, layers: LayerSet, inner: S) -> Self {
        Self {
            stages: stages.into(),
            layers,
            inner,
        }
    }
}

/// One step on a request's path. It refuses, answers, or calls `next` and may then edit the
/// response.
pub(crate) trait Stage: Send + Sync + 'static {
    /// The step's name in traces.
    const NAME: &'static str;

    fn run(&self, call: &mut Call, next: Next<'_>) -> impl Future<Output = StageResult> + Send;

    /// Returns the outcome if the stage can decide without waiting and need not edit the response,
    /// which saves allocating a future. With `None`, [`run`](Self::run) is called.
    fn at_once(&self, _call: &mut Call) -> Option<CheckResult> {
        None
    }
}

/// A stage that never waits and never edits the response, written as a plain function.
pub(crate) trait Check: Send + Sync + 'static {
    const NAME: &'static str;

    fn check(&self, call: &mut Call) -> CheckResult;
}

/// The outcome of a [`Check`]: a refusal, a response of its own, or `Ok(None)` to pass the call on.
pub(crate) type CheckResult = Result<Option<Response<Body>>, Refusal>;

impl<T: Check> Stage for T {
    const NAME: &'static str = <T as Check>::NAME;

    async fn run(&self, call: &mut Call, next: Next<'_>) -> StageResult {
        match self.check(call)? {
            Some(response) => Ok(response),
            None => next.run(call).await,
        }
    }

    fn at_once(&self, call: &mut Call) -> Option<CheckResult> {
        Some(self.check(call))
    }
}

pub(crate) type StageResult = Result<Response<Body>, Refusal>;

pub(crate) type AnyStage = Arc<dyn DynStage>;

/// Makes a `Clone` stage a tower layer. The second argument is its [`LayerKind`](order::LayerKind),
/// if its place among the other layers matters.
macro_rules! stage_layer {
    ($stage:ty $(, $kind:ident)?) => {
        impl<S> tower::Layer<S> for $stage {
            type Service = $crate::stage::Guarded<S>;

            fn layer(&self, inner: S) -> Self::Service {
                let stage: $crate::stage::AnyStage = std::sync::Arc::new(self.clone());
                let layers: &[$crate::stage::order::LayerKind] =
                    &[$($crate::stage::order::LayerKind::$kind)?];
                $crate::stage::Guarded::new([stage], layers.iter().copied().collect(), inner)
            }
        }
    };
}
pub(crate) use stage_layer;

/// A request, and what the stages so far have learned about it.
pub(crate) struct Call {
    /// The request. It is replaced by an empty one when the inner service gets it.
    pub request: Request<Body>,
    pub method: Method,
    /// The client's connection, if the server has put it in the request's extensions.
    pub connection: Option<Arc<ClientConnection>>,
    /// The client's address, which the authenticate stage sets.
    pub address: Option<IpAddr>,
    pub identity: Option<Identity>,
    /// The token that proved the identity. It is not passed to the inner service.
    pub token: Option<Arc<Token>>,
    /// The parsed body. It is `None` before inspection, and for a GET or DELETE.
    pub message: Option<Message>,
    /// The message is known to be nested no deeper than this.
    pub checked_depth: usize,
    /// The metadata URL and scopes that a `WWW-Authenticate` header names.
    pub challenge: Option<Arc<Challenge>>,
    /// The earlier calls that started the stream or the tasks which this call resumes.
    pub resumes: Vec<StartedBy>,
    /// The refusal that the anti-spoof guard would have given, if it were not in report mode.
    pub reported: Option<Refusal>,
    /// What a policy or a limit decided.
    pub decision: Option<Decision>,
    /// Whether the call needs an approval that it has not used yet. The inner service never gets
    /// such a call.
    pub awaits_approval: bool,
    /// The id of the call's audit line, if the route is audited.
    pub request_id: Option<HeaderValue>,
    /// The person whom an expired, replaced or revoked token was issued to, for the audit trail.
    pub former_holder: Option<Identity>,
    /// Learns why a stage ended the call. The authenticate stage creates it.
    pub interruption: Option<Interruption>,
    /// The layers that the request has passed, including those of the service that has it now.
    pub passed: LayerSet,
    /// Whether the inner service has got the request.
    pub forwarded: bool,
    /// Where the authenticate stage waits to learn the message, which later stages read.
    pub message_slot: Option<MessageSlot>,
    /// Where to report to an audit layer that is mounted by itself, further out.
    audit_slot: Option<AuditSlot>,
}

impl Drop for Call {
    fn drop(&mut self) {
        if let Some(audit_slot) = &self.audit_slot {
            audit_slot.note(self);
        }
    }
}

/// Carries a caller without a user id between layers, where handlers cannot take it for an
/// [`Identity`].
#[derive(Clone)]
struct AnonymousIdentity(Identity);

/// Receives a call's message when the call is passed to the inner service.
#[derive(Clone, Default)]
pub(crate) struct MessageSlot(pub Arc<SetOnce<Message>>);

/// Carries [`Call::resumes`] between layers that are mounted one by one.
#[derive(Clone)]
struct ResumedCalls(Vec<StartedBy>);

impl Call {
    /// Returns the caller, or a 500 if no authentication ran before this stage.
    pub fn identity(&self) -> Result<&Identity, Refusal> {
        self.identity.as_ref().ok_or_else(|| {
            tracing::error!(
                "a layer that needs an identity ran first: mount a credential layer outside it"
            );
            Refusal::Misconfigured
        })
    }

    /// Returns the caller, or a 500 unless a credential layer has verified them. Stages that vouch
    /// for the caller to the service use this, so that they never accept an identity made up for a
    /// test.
    pub fn verified_identity(&self) -> Result<&Identity, Refusal> {
        let identity = self.identity()?;
        if identity.is_unverified() {
            tracing::error!(
                "an identity from seatgate::testing is never stamped or bound: mount a credential layer"
            );
            return Err(Refusal::Misconfigured);
        }
        Ok(identity)
    }

    /// Returns whether the response only waits for notifications, so that ending it loses no work.
    pub fn is_listening(&self) -> bool {
        self.method == Method::GET
            || self.message.as_ref().and_then(Message::method) == Some(LISTEN)
    }

    /// Returns whose share the call counts against: the caller's, or else that of the client's
    /// address.
    pub fn holder(&self) -> Option<Holder> {
        if let Some(caller) = &self.identity {
            return Some(caller.holder());
        }
        Some(Holder::of_address(Some(self.address?)))
    }

    /// Turns the outcome of the stages into the response that the client gets.
    pub fn respond(&self, outcome: StageResult) -> Response<Body> {
        match outcome {
            Ok(mut response) => {
                // A service that refuses a token by itself does not know where clients get another.
                if response.status() == StatusCode::UNAUTHORIZED
                    && let Some(refusal) = response.extensions().get::<Refusal>()
                    && let Some(challenge) = &self.challenge
                    && let Some(header) = refusal.challenge(challenge)
                {
                    response.headers_mut().insert(WWW_AUTHENTICATE, header);
                }
                response
            }
            Err(refusal) => {
                let mut response =
                    refusal.respond(self.message.as_ref(), self.challenge.as_deref());
                if let Some(decision) = &self.decision
                    && !decision.is_allowed()
                {
                    response.extensions_mut().insert(decision.clone());
                }
                if let Some(sender) = self.holder() {
                    response.extensions_mut().insert(sender);
                }
                response
            }
        }
    }

    /// Starts a call of a stage's own, by the same caller, which sends `message` in `request`. The
    /// stages further out never hear of it.
    pub fn beside(&self, mut request: Request<Body>, message: Message) -> Self {
        request.extensions_mut().remove::<AuditSlot>();
        request.extensions_mut().remove::<MessageSlot>();
        let mut call = Self::new(request);
        call.identity = self.identity.clone();
        call.message = Some(message);
        call.interruption = self.interruption.clone();
        call.passed = self.passed;
        call
    }

    /// Starts a call with what layers further out have left in the extensions of `request`.
    fn new(request: Request<Body>) -> Self {
        let known = request.extensions();
        let anonymous = known.get().map(|AnonymousIdentity(caller)| caller);
        let resumes = match known.get() {
            Some(ResumedCalls(calls)) => calls.clone(),
            None => Vec::new(),
        };
        Self {
            method: request.method().clone(),
            identity: known.get::<Identity>().or(anonymous).cloned(),
            message: known.get().cloned(),
            checked_depth: usize::MAX,
            challenge: known.get().cloned(),
            resumes,
            connection: known.get().cloned(),
            address: None,
            token: None,
            reported: None,
            decision: None,
            awaits_approval: false,
            request_id: known
                .get()
                .map(|audit_slot: &AuditSlot| audit_slot.request_id.clone()),
            former_holder: None,
            interruption: known.get().cloned(),
            passed: known.get().copied().unwrap_or_default(),
            forwarded: false,
            message_slot: known.get().cloned(),
            audit_slot: known.get().cloned(),
            request,
        }
    }

    /// Takes the request for the inner service, and puts what the stages have learned into its
    /// extensions.
    fn take_request(&mut self) -> Request<Body> {
        let mut request = std::mem::take(&mut self.request);
        let known = request.extensions_mut();
        known.insert(self.passed);
        if let Some(caller) = self.identity.clone() {
            if caller.is_anonymous() {
                known.insert(AnonymousIdentity(caller));
            } else {
                known.insert(caller);
            }
        }
        if let Some(message) = &self.message {
            known.insert(message.clone());
        }
        if let Some(interruption) = &self.interruption {
            known.insert(interruption.clone());
        }
        if let Some(slot) = self.message_slot.take() {
            if let Some(message) = &self.message {
                // It is already set if a layer further out has read the message.
                let _ = slot.0.set(message.clone());
            } else {
                known.insert(slot);
            }
        }
        if let Some(decision) = &self.decision {
            known.insert(decision.clone());
        }
        if !self.resumes.is_empty() {
            known.insert(ResumedCalls(std::mem::take(&mut self.resumes)));
        }
        if let Some(challenge) = &self.challenge {
            known.insert(Arc::clone(challenge));
        }
        request
    }
}

/// The remaining stages, then the inner service.
pub(crate) struct Next<'a> {
    stages: &'a [AnyStage],
    inner: &'a mut dyn Inner,
}

impl<'a> Next<'a> {
    /// Returns the same stages and service, for a stage that calls them more than once.
    pub fn reborrow(&mut self) -> Next<'_> {
        Next {
            stages: self.stages,
            inner: &mut *self.inner,
        }
    }

    pub fn run<'c>(self, call: &'c mut Call) -> BoxFuture<'c, StageResult>
    where
        'a: 'c,
    {
        let Some((stage, stages)) = self.stages.split_first() else {
            if call.awaits_approval {
                return Box::pin(std::future::ready(Err(Refusal::ApprovalRequired(None))));
            }
            step("service");
            call.forwarded = true;
            return self.inner.call(call);
        };
        step(stage.name());
        stage.run_boxed(
            call,
            Next {
                stages,
                inner: self.inner,
            },
        )
    }
}

/// [`Stage`] as a trait object.
pub(crate) trait DynStage: Send + Sync {
    fn name(&self) -> &'static str;
    fn run_boxed<'a>(&'a self, call: &'a mut Call, next: Next<'a>) -> BoxFuture<'a, StageResult>;
}

impl<T: Stage> DynStage for T {
    fn name(&self) -> &'static str {
        T::NAME
    }

    fn run_boxed<'a>(&'a self, call: &'a mut Call, next: Next<'a>) -> BoxFuture<'a, StageResult> {
        match self.at_once(call) {
            None => Box::pin(self.run(call, next)),
            Some(Ok(None)) => next.run(call),
            Some(Ok(Some(response))) => Box::pin(std::future::ready(Ok(response))),
            Some(Err(refusal)) => Box::pin(std::future::ready(Err(refusal))),
        }
    }
}

/// The inner service as a trait object.
trait Inner: Send {
    fn call(&mut self, call: &mut Call) -> BoxFuture<'_, StageResult>;
}

/// The inner service, after it was polled ready. Its error is kept here until all stages have
/// returned, so that they need not be generic over the error's type.
struct ReadyService<S, E> {
    service: S,
    /// False once the service has been called. It must be polled again before another call.
    is_ready: bool,
    error: Option<E>,
}

impl<S, Out> Inner for ReadyService<S, S::Error>
where
    S: Service<Request<Body>, Response = Response<Out>> + Send,
    S::Future: Send,
    S::Error: Send,
    Out: http_body::Body<Data = Bytes> + Send + 'static,
    Out::Error: Into<BoxError>,
{
    fn call(&mut self, call: &mut Call) -> BoxFuture<'_, StageResult> {
        let request = call.take_request();
        Box::pin(async {
            if !std::mem::take(&mut self.is_ready)
                && let Err(error) = std::future::poll_fn(|cx| self.service.poll_ready(cx)).await
            {
                self.error = Some(error);
                return Err(Refusal::UpstreamUnavailable);
            }
            match self.service.call(request).await {
                Ok(response) => Ok(response.map(|body| Body::new(body).buffer_if_ready())),
                Err(error) => {
                    self.error = Some(error);
                    Err(Refusal::UpstreamUnavailable)
                }
            }
        })
    }
}
