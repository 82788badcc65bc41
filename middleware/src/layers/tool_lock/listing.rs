//! The layer's own `tools/list`, for a client that calls without having listed.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::{HeaderName, HeaderValue, Response, StatusCode};
use http_body_util::BodyExt;
use parking_lot::Mutex;

use super::views::{Verdict, View};
use super::{Entry, Shared, ToolLockLayer, ToolsVersion, copy_with_body, screen};
use crate::base::body::Body;
use crate::identity::Identity;
use crate::mcp::limits::Limits;
use crate::mcp::message::Message;
use crate::mcp::method::TOOLS_LIST;
use crate::mcp::protocol::{
    LAST_EVENT_ID, META_CLIENT_CAPABILITIES, META_CLIENT_INFO, META_VERSION, METHOD_HEADER,
    NAME_HEADER,
};
use crate::mcp::refusal::Refusal;
use crate::mcp::reply::{Editor, Edits, Outline, Prefilter, Rewrite, Strictness, Unreadable};
use crate::mcp::{SESSION_ID, json};
use crate::stage::{Call, Next};

/// How long all pages may take together. It includes the start of a server.
const LONGEST_CHECK: Duration = Duration::from_secs(90);
const MOST_PAGES: usize = 100;

/// What one page says about the locked tools.
struct Page {
    /// The position of each locked tool on the page, and whether it is unchanged.
    entries: Vec<(usize, bool)>,
    /// The cursor of the next page, as JSON text.
    next_cursor: Option<String>,
}

/// The answer to the layer's request, once it has come. The error says why it holds no list.
type Answer = Arc<Mutex<Option<Result<Page, &'static str>>>>;

/// Finds the answer in a reply, and edits nothing.
struct PageReader {
    shared: Arc<Shared>,
    caller: Identity,
    id: String,
    answer: Answer,
}

impl ToolLockLayer {
    /// Lists the tools as the sender of `call`, stores the outcome in `view`, and returns what it
    /// says about the tool at `position`.
    pub(super) async fn check(
        &self,
        call: &mut Call,
        mut next: Next<'_>,
        view: &View,
        position: usize,
    ) -> Result<Verdict, Refusal> {
        let views = &self.shared.views;
        let check = async move {
            let _turn = view.listing.lock().await;
            if let Some(verdict) = views.verdict(view, position) {
                return Ok(verdict);
            }
            let mut listed = views.begin_list(views.stamp());
            let mut cursor = None;
            for _ in 0..MOST_PAGES {
                let asked = self.ask_for_page(call, next.reborrow(), cursor.as_deref());
                let (page, version) = asked.await?;
                if cursor.is_none() {
                    listed.stamp.version = version;
                }
                for (position, is_same) in page.entries {
                    listed.add(position, is_same);
                }
                cursor = page.next_cursor;
                if cursor.is_none() {
                    let verdict = listed.verdict(position);
                    view.set(listed);
                    return Ok(verdict);
                }
            }
            Err(unchecked("it has over 100 pages"))
        };
        tokio::time::timeout(LONGEST_CHECK, check)
            .await
            .unwrap_or(Err(Refusal::UpstreamTimeout))
    }

    async fn ask_for_page(
        &self,
        call: &mut Call,
        next: Next<'_>,
        cursor: Option<&str>,
    ) -> Result<(Page, Option<ToolsVersion>), Refusal> {
        // Servers route a session's answers by id. A caller who could guess this one could have
        // another page sent in its place.
        let random = getrandom::u64().map_err(|_| Refusal::Misconfigured)?;
        let id = format!("seatgate-{random:016x}");
        let message = list_message(&id, call.message.as_ref(), cursor, &self.limits)?;
        let mut own = list_call(call, message.clone());
        let is_in_session = own.request.headers().contains_key(SESSION_ID);
        let response = next.run(&mut own).await?;
        check_status(&response, is_in_session)?;
        let version = response.extensions().get().copied();

        let caller = call.identity()?.clone();
        let reservation = self.limits.reserve_reply(caller.holder());
        let answer = Answer::default();
        let reader = PageReader {
            shared: Arc::clone(&self.shared),
            caller,
            id,
            answer: Arc::clone(&answer),
        };
        let rewrite = Rewrite::new(reader, Strictness::Required(message));
        let mut body = rewrite.apply(response, reservation).await?.into_body();
        loop {
            // A stream may stay open after its answer.
            let found = answer.lock().take();
            if let Some(found) = found {
                return Ok((found.map_err(unchecked)?, version));
            }
            let has_ended = !matches!(body.frame().await, Some(Ok(_)));
            if has_ended && answer.lock().is_none() {
                return Err(unchecked("the reply has no answer"));
            }
        }
    }
}

impl PageReader {
    fn read(&self, result: Option<&str>) -> Result<Page, &'static str> {
        let result = result.ok_or("the answer is an error")?;
        let [tools, cursor] = json::pick(result, ["tools", "nextCursor"])
            .map_err(|_| "a key is in the wrong case")?;
        let tools = tools.filter(|tools| tools.starts_with('[') || *tools == "null");
        let mut entries = Vec::new();
        for entry in json::elements(tools.ok_or("the result lacks the list")?) {
            if let Entry::Locked { position, is_same } = self.shared.judge(entry, &self.caller) {
                entries.push((position, is_same));
            }
        }
        let cursor = cursor.filter(|cursor| !matches!(*cursor, "null" | r#""""#));
        Ok(Page {
            entries,
            next_cursor: cursor.map(str::to_owned),
        })
    }
}

impl Editor for PageReader {
    fn markers(&self) -> &'static Prefilter {
        screen::markers()
    }

    fn edit(&self, message: &Outline<'_>, _: &mut Edits<'_>) -> Result<bool, Unreadable> {
        let [id, result, method] = message.pick(message.text(), ["id", "result", "method"])?;
        if method.is_none() && id.and_then(json::string).as_deref() == Some(&self.id) {
            let page = self.read(result);
            *self.answer.lock() = Some(page);
        }
        Ok(true)
    }
}

/// Builds the request for one page. It introduces the client as `call` does, in a revision that has
/// no handshake.
fn list_message(
    id: &str,
    call: Option<&Message>,
    cursor: Option<&str>,
    limits: &Limits,
) -> Result<Message, Refusal> {
    let meta = call.and_then(Message::meta).unwrap_or_default();
    let mut introduction = Vec::new();
    for (key, value) in json::members(meta) {
        let key = key.decoded();
        if [META_VERSION, META_CLIENT_INFO, META_CLIENT_CAPABILITIES].contains(&&*key) {
            introduction.push(format!(r#""{key}":{value}"#));
        }
    }
    let mut params = Vec::new();
    if !introduction.is_empty() {
        params.push(format!(r#""_meta":{{{}}}"#, introduction.join(",")));
    }
    if let Some(cursor) = cursor {
        params.push(format!(r#""cursor":{cursor}"#));
    }
    let text = format!(
        r#"{{"jsonrpc":"2.0","id":"{id}","method":"{TOOLS_LIST}","params":{{{}}}}}"#,
        params.join(",")
    );
    // The limit on size is for what callers send.
    let mut wider = limits.clone();
    wider.body = text.len();
    Message::parse(Bytes::from(text), &wider).map_err(|_| unchecked("its cursor is malformed"))
}

/// Builds the call that sends `message` with the headers and extensions of `call`.
fn list_call(call: &Call, message: Message) -> Call {
    let mut request = copy_with_body(&call.request, Body::from(message.bytes()));
    let headers = request.headers_mut();
    let mut stale: Vec<HeaderName> = vec![NAME_HEADER, LAST_EVENT_ID];
    for name in headers.keys() {
        if name.as_str().starts_with("mcp-param-") {
            stale.push(name.clone());
        }
    }
    for name in stale {
        headers.remove(name);
    }
    headers.insert(CONTENT_LENGTH, message.as_bytes().len().into());
    if let Some(method) = headers.get_mut(METHOD_HEADER) {
        *method = HeaderValue::from_static(TOOLS_LIST);
    }
    call.beside(request, message)
}

/// Turns a reply that is no success into the refusal of the call that waits for it.
fn check_status(response: &Response<Body>, is_in_session: bool) -> Result<(), Refusal> {
    if let Some(refusal) = response.extensions().get::<Refusal>() {
        return Err(refusal.clone());
    }
    match response.status() {
        status if status.is_success() => Ok(()),
        StatusCode::NOT_FOUND if is_in_session => Err(Refusal::UnknownSession),
        StatusCode::BAD_REQUEST | StatusCode::NOT_ACCEPTABLE => Err(Refusal::BadRequest(
            "the MCP server would not list its tools for this request, so check its session, its revision \
             of MCP and its Accept header"
                .into(),
        )),
        _ => Err(unchecked("its status is no success")),
    }
}

fn unchecked(cause: &'static str) -> Refusal {
    tracing::warn!(
        cause,
        "refused a call, because the server's list of tools cannot be compared with the lock"
    );
    Refusal::UpstreamInvalid
}
