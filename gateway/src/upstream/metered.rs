//! Counting the calls that reach an upstream, and learning its tools' names from its lists.

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use http::{Request, Response};
use http_body_util::BodyExt;
use seatgate::{Body, Message};
use tower::Service;

use super::{Upstream, answer_in};
use crate::telemetry::CallMetrics;

/// A longer list teaches nothing.
const LARGEST_LIST: usize = 2 << 20;

#[derive(Clone)]
pub struct Metered {
    pub upstream: Upstream,
    /// `None` if nobody can read them.
    pub calls: Option<Arc<CallMetrics>>,
}

/// Reads the copy once the reply is over.
struct ListCopy {
    bytes: Vec<u8>,
    calls: Arc<CallMetrics>,
}

impl Service<Request<Body>> for Metered {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.upstream.poll_ready(cx)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let Some(calls) = &self.calls else { return self.upstream.call(request) };
        let message = request.extensions().get::<Message>();
        calls.count(message, request.extensions().get(), true);
        if message.and_then(Message::method) != Some("tools/list") || !calls.wants_a_list() {
            return self.upstream.call(request);
        }
        let mut copy = ListCopy { bytes: Vec::new(), calls: Arc::clone(calls) };
        let copied = |body: Body| Body::new(body.inspect_frame(move |frame| copy.add(frame.data_ref())));
        self.upstream.call(request).map_ok(|response| response.map(copied)).boxed()
    }
}

impl ListCopy {
    fn add(&mut self, data: Option<&bytes::Bytes>) {
        if let Some(data) = data.filter(|data| self.bytes.len() + data.len() <= LARGEST_LIST) {
            self.bytes.extend_from_slice(data);
        }
    }
}

impl Drop for ListCopy {
    fn drop(&mut self) {
        let (bytes, calls) = (std::mem::take(&mut self.bytes), Arc::clone(&self.calls));
        let learn = move || {
            let answer = answer_in(&bytes).unwrap_or_default();
            let tools = answer["result"]["tools"].as_array().into_iter().flatten();
            calls.add_tools(tools.filter_map(|tool| tool["name"].as_str()));
        };
        tokio::runtime::Handle::try_current()
            .into_iter()
            .zip([learn])
            .for_each(|(on, work)| drop(on.spawn_blocking(work)));
    }
}
