//! Answers one HTTP request on a bridged route: finds its session and its server, and passes its message on.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use http::header::ACCEPT;
use http::request::Parts;
use http::{HeaderValue, Method, Response, StatusCode};
use seatgate::util::json::Object;
use seatgate::util::{ToolsVersion, method, protocol, sse};
use seatgate::{Body, Message, Refusal};

use super::caller::Caller;
use super::handshake::{Greeting, Opening};
use super::instance::Lease;
use super::reply::{self, ToClient};
use super::requester::{Abilities, Requester};
use super::rpc::{CAPABILITIES, Rpc};
use super::session::{Asker, Session};
use super::sessions::{Audience, Owner, Reach};
use super::{Bridged, RouteSettings, legacy_client, modern_client, sanitize, translate};
use crate::upstream::timed_out;

/// The most bytes in `initialize`, or in a client's capabilities. A session or a server keeps them.
const LARGEST_INTRODUCTION: usize = 64 << 10;
const ROOTS_CHANGED: &str = "notifications/roots/list_changed";

/// One request on its way through the bridge.
struct Exchange<'a> {
    route: &'a Bridged,
    owner: Arc<Owner>,
    requester: Requester,
    /// The version of the server whose tools the route's lock has compared for this call.
    checked_tools: Option<ToolsVersion>,
    lists_tools: bool,
}

impl Bridged {
    /// Answers a request that has passed the gate. `message` is its body, if it is a POST.
    ///
    /// # Errors
    ///
    /// Returns why the request cannot be served, such as an unknown session or a server that did not start.
    pub async fn send(
        &self,
        head: Parts,
        message: Option<&Message>,
    ) -> Result<Response<Body>, Refusal> {
        let http_method = head.method.clone();
        let settings = self.settings();
        let checked_tools = head.extensions.get().copied();
        let mut caller = Caller::of(head, &self.gate, settings.shares_process())?;
        if !settings.is_process() {
            caller.keep_headers()?;
        }
        let exchange = Exchange {
            route: self,
            checked_tools,
            lists_tools: message.and_then(Message::method) == Some(method::TOOLS_LIST),
            owner: self.servers.sessions.owner(&settings.path, &caller),
            requester: Requester {
                caller: Arc::new(caller),
                session: None,
                is_modern: false,
                abilities: Abilities::default(),
                response_timeout: self.response_timeout,
                call_slots: Arc::clone(&self.servers.call_slots),
            },
        };
        let answer = async {
            match (http_method, message) {
                (Method::POST, Some(message)) => exchange.post(message).await,
                (Method::GET, _) => exchange.open_stream(),
                (Method::DELETE, _) => exchange.delete(),
                _ => Err(Refusal::MethodNotAllowed("POST")),
            }
        };
        match tokio::time::timeout(self.response_timeout, answer).await {
            Ok(outcome) => outcome,
            Err(_) => Err(timed_out(self.bridge.launcher.transport.name())),
        }
    }

    pub(super) fn settings(&self) -> &RouteSettings {
        &self.bridge.launcher.settings
    }
}

impl Exchange<'_> {
    async fn post(mut self, message: &Message) -> Result<Response<Body>, Refusal> {
        let request = self.read(message).await?;
        let version = self.requester.caller.header(protocol::VERSION_HEADER);
        let names_modern = message
            .protocol_version()
            .is_some_and(|version| !protocol::LEGACY.contains(&version));
        if names_modern || version == protocol::MODERN {
            return self
                .post_modern(request, message.protocol_version().is_some())
                .await;
        }
        if request.is_request() && request.method() == method::INITIALIZE {
            return self.initialize(request).await;
        }
        if !version.is_empty() && !protocol::LEGACY.contains(&version) {
            return Err(Refusal::BadRequest(
                "MCP-Protocol-Version names no known revision".into(),
            ));
        }

        self.requester.session = self.session()?;
        if !request.is_request() {
            self.pass_on(request).await?;
            return Ok(reply::empty(StatusCode::ACCEPTED));
        }
        if let Some(session) = &self.requester.session
            && self.takes_events()
        {
            self.requester.abilities = session.abilities;
        }
        let (lease, greeting) = self.server(|| self.requester.initialize(), false).await?;
        self.call(lease, greeting, request).await
    }

    /// Copies `message` as the server is to see it.
    async fn read(&self, message: &Message) -> Result<Rpc, Refusal> {
        let caller = &self.requester.caller;
        let bytes = message.as_bytes().len();
        // The gate stops counting the request when its response begins, and a busy server may not have read it then.
        let permit = caller
            .budget
            .as_ref()
            .map(|budget| Arc::new(budget.count_request(bytes)));
        let client_roots = self.route.settings().client_roots;
        let mut identity = None;
        if self.route.settings().is_process() {
            // An SSE server finds the same in each message's headers.
            identity = caller.identity().cloned();
        }
        let message = message.clone();
        caller
            .compute(bytes, move || {
                sanitize::for_server(&message, permit, client_roots, identity.as_ref())
            })
            .await
    }

    /// Answers a message of revision 2026-07-28. `has_version` tells whether its `_meta` names the revision.
    async fn post_modern(
        mut self,
        request: Rpc,
        has_version: bool,
    ) -> Result<Response<Body>, Refusal> {
        if !request.is_request() {
            // Such a client cancels a call by closing its response, and has nothing else to notify of.
            return Ok(reply::empty(StatusCode::ACCEPTED));
        }
        if request.method() == method::INITIALIZE {
            return Ok(reply::json(
                request.error(protocol::METHOD_NOT_FOUND, "Method not found"),
                true,
            ));
        }
        let mut capabilities: Option<Object> = None;
        if has_version {
            capabilities = request.get(CAPABILITIES);
        }
        let Some(capabilities) = capabilities else {
            let text = "_meta needs protocolVersion and clientCapabilities.";
            let mut response = reply::json(request.error(protocol::INVALID_PARAMS, text), true);
            *response.status_mut() = StatusCode::BAD_REQUEST;
            return Ok(response);
        };
        if capabilities.as_str().len() > LARGEST_INTRODUCTION {
            return Err(Refusal::TooLarge(LARGEST_INTRODUCTION));
        }
        self.requester.is_modern = true;
        if modern_client::can_be_asked(&request.method()) {
            self.requester.abilities = Abilities::of(&capabilities);
        }

        // A parked call stays with its server, even if new calls now go to another.
        let parked = self.owner.parked.lock().take_for(&request);
        if let Some(parked) = parked {
            let requester = self.requester.clone();
            let owner = Arc::clone(&self.owner);
            let envelope = request.envelope();
            let resume =
                move |client| modern_client::resume(owner, parked, request, requester, client);
            return self.respond(envelope, resume).await;
        }
        let (lease, greeting) = self
            .server(|| Opening::own_initialize(&capabilities), false)
            .await?;
        self.call(lease, greeting, request).await
    }

    async fn initialize(mut self, request: Rpc) -> Result<Response<Body>, Refusal> {
        if request.size() > LARGEST_INTRODUCTION {
            return Err(Refusal::TooLarge(LARGEST_INTRODUCTION));
        }
        let sessions = &self.route.servers.sessions;
        let guard = sessions.open(&self.owner, request.clone(), &self.requester.caller)?;
        self.requester.session = Some(Arc::clone(&guard.session));

        let (lease, greeting) = self.server(|| self.requester.initialize(), true).await?;
        let answer = match &*greeting {
            Greeting::Legacy(answer) if lease.opening.is_shared => {
                translate::shared_initialize(&request, answer)
            }
            Greeting::Legacy(answer) => answer.clone(),
            Greeting::Modern(answer) => translate::initialize_from_discover(&request, answer),
            Greeting::Refused(error) => {
                return Ok(reply::json(
                    error.clone().with(&["id"], &request.id()),
                    false,
                ));
            }
        };
        let mut response = reply::json(answer.with(&["id"], &request.id()), false);
        let id = HeaderValue::from_str(&guard.session.id).map_err(|_| Refusal::Misconfigured)?;
        response.headers_mut().insert(protocol::SESSION_ID, id);
        guard
            .session
            .meets_server(lease.launcher.id, lease.fingerprint);
        guard.keep();
        Ok(response)
    }

    /// Opens the session's stream for messages that belong to no call. It starts no server, and outlasts any.
    fn open_stream(mut self) -> Result<Response<Body>, Refusal> {
        let session = self.session()?.ok_or(Refusal::MethodNotAllowed("POST"))?;
        let mut messages = session.open_stream();
        self.requester.session = Some(session);
        for instance in self.route.servers.serving(&self.audience()) {
            instance.watch_credential(&self.requester.caller, &self.route.gate);
        }
        let stream = reply::messages(move |client| async move {
            while let Some(message) = messages.recv().await {
                client.send(Arc::unwrap_or_clone(message)).await?;
            }
            Ok(())
        });
        Ok(reply::events(stream, Rpc::default()))
    }

    fn delete(self) -> Result<Response<Body>, Refusal> {
        let session = self.session()?.ok_or(Refusal::MethodNotAllowed("POST"))?;
        self.owner.close(&session);
        Ok(reply::empty(StatusCode::OK))
    }

    /// Passes on a notification, or an answer to a question. Neither starts a server.
    async fn pass_on(&self, message: Rpc) -> Result<(), Refusal> {
        if message.is_response() {
            return self.pass_answer(message).await;
        }
        let method = message.method();
        for instance in self.route.servers.serving(&self.audience()) {
            if method == method::CANCELLED {
                instance
                    .peer
                    .cancel(message.clone(), &self.requester)
                    .await?;
                continue;
            }
            if !instance.fits(&self.requester.caller) {
                continue;
            }
            let Some(greeting) = instance.greeting() else {
                continue;
            };
            if method == method::INITIALIZED {
                instance.confirm(&greeting).await?;
            } else if matches!(*greeting, Greeting::Legacy(_)) {
                if method == ROOTS_CHANGED && !self.route.settings().client_roots {
                    continue;
                }
                {
                    let mut calls = instance.peer.calls();
                    calls.note_client(&self.requester.origin());
                    if method == ROOTS_CHANGED {
                        calls.roots_changed_by = Some(self.requester.origin());
                    }
                }
                instance
                    .peer
                    .send(message.clone(), Some(&self.requester.caller))
                    .await?;
            }
        }
        Ok(())
    }

    /// Takes `answer` to whoever asked this session. An answer that nobody asked this session for is dropped.
    async fn pass_answer(&self, answer: Rpc) -> Result<(), Refusal> {
        let Some(session) = &self.requester.session else {
            return Ok(());
        };
        let Some(id) = answer.get(&["id"]) else {
            return Ok(());
        };
        match session.take_question(id) {
            Some(Asker::Server { peer, envelope }) => {
                if let Some(peer) = peer.upgrade() {
                    let answer = answer.with(&["id"], &envelope.id());
                    peer.send(answer, Some(&self.requester.caller)).await?;
                }
            }
            Some(Asker::Bridge(sender)) => {
                // The call may have ended meanwhile.
                let _ = sender.send(answer);
            }
            None => {}
        }
        Ok(())
    }

    /// Finds or starts the server for this request, and waits until it is ready.
    ///
    /// A new server is opened with the result of `initialize`. `is_initialize` tells that this request is that one.
    async fn server(
        &self,
        initialize: impl Fn() -> Rpc,
        is_initialize: bool,
    ) -> Result<(Lease, Arc<Greeting>), Refusal> {
        let probes = &self.route.bridge.launcher.probes;
        let audience = self.audience();
        let acquire = |probes: bool| {
            let opening = || {
                Opening::new(
                    initialize(),
                    &audience,
                    &self.requester,
                    probes,
                    is_initialize,
                    self.route.settings(),
                )
            };
            self.route
                .servers
                .acquire(self.route, &audience, &self.requester, opening)
        };

        let mut lease = acquire(self.requester.is_modern && probes.load(Ordering::Relaxed))?;
        let mut outcome = lease.greeted().await;
        if lease.opening.probes && matches!(outcome, Err(Refusal::UpstreamNotStarted)) {
            // Some servers exit on any first message but `initialize`.
            lease = acquire(false)?;
            outcome = lease.greeted().await;
            if matches!(outcome.as_deref(), Ok(Greeting::Legacy(_))) {
                probes.store(false, Ordering::Relaxed);
            }
        }
        let greeting = outcome?;

        let has_opened_it = lease.opening.session.is_some()
            && lease.opening.session.as_deref() == self.requester.session_id();
        match &*greeting {
            // That client sends `notifications/initialized` when it is ready.
            _ if has_opened_it || is_initialize => {}
            Greeting::Modern(_) if self.requester.session.is_none() => {}
            _ => lease.confirm(&greeting).await?,
        }
        Ok((lease, greeting))
    }

    /// Sends `request` to its server, and responds with what comes back.
    async fn call(
        &self,
        lease: Lease,
        greeting: Arc<Greeting>,
        request: Rpc,
    ) -> Result<Response<Body>, Refusal> {
        let tools_version = lease.peer.tools_version();
        if self
            .checked_tools
            .is_some_and(|checked| checked != tools_version)
        {
            // The lock lists this server's tools, and then sends the call again.
            let mut response = reply::empty(StatusCode::CONFLICT);
            response.extensions_mut().insert(tools_version);
            return Ok(response);
        }
        let requester = self.requester.clone();
        let servers = Arc::clone(&self.route.servers);
        let envelope = request.envelope();
        let call = move |client: ToClient| async move {
            match (&*greeting, requester.is_modern) {
                (Greeting::Refused(_), _) => Err(Refusal::UpstreamInvalid),
                (Greeting::Legacy(_), false) => {
                    legacy_client::call_legacy(&lease, request, &requester, &client).await
                }
                (Greeting::Modern(_), false) => {
                    legacy_client::call_modern(&lease, request, &requester, &client).await
                }
                (Greeting::Legacy(answer), true) => {
                    modern_client::call_legacy(
                        lease,
                        answer,
                        request,
                        &requester,
                        &servers.sessions,
                        &client,
                    )
                    .await
                }
                (Greeting::Modern(_), true) => {
                    modern_client::call_modern(lease, request, &requester, &client).await
                }
            }
        };
        let mut response = self.respond(envelope, call).await?;
        if self.lists_tools {
            response.extensions_mut().insert(tools_version);
        }
        Ok(response)
    }

    /// Responds with the messages that `produce` sends. `envelope` has the id of the request.
    async fn respond<F>(
        &self,
        envelope: Rpc,
        produce: impl FnOnce(ToClient) -> F,
    ) -> Result<Response<Body>, Refusal>
    where
        F: Future<Output = Result<(), Refusal>> + Send + 'static,
    {
        let messages =
            reply::beginning_within(self.route.response_timeout, reply::messages(produce));
        reply::respond(
            messages,
            envelope,
            self.takes_events(),
            self.requester.is_modern,
        )
        .await
    }

    /// Returns the session that the request names, if it names one.
    fn session(&self) -> Result<Option<Arc<Session>>, Refusal> {
        match self.requester.caller.header(protocol::SESSION_ID) {
            "" => Ok(None),
            id => self.owner.session(id).map(Some),
        }
    }

    /// Returns the clients with which this request shares a server.
    fn audience(&self) -> Audience {
        let reach = match self.requester.session_id() {
            _ if !self.route.settings().per_session => Reach::Caller,
            Some(id) => Reach::Session(id.to_owned()),
            None => Reach::Sessionless,
        };
        Audience {
            owner: Arc::clone(&self.owner),
            reach,
        }
    }

    /// Whether the client accepts an event stream as the response.
    fn takes_events(&self) -> bool {
        let accept = self.requester.caller.header(ACCEPT);
        accept.is_empty() || accept.contains(sse::MEDIA_TYPE) || accept.contains("*/*")
    }
}
