//! Counting the calls that reach an upstream, and learning its tools' names from its lists.

use std::sync::Arc;

use http::Response;
use http_body_util::BodyExt;
use seatgate::{Body, Decision, Message};

use super::answer_in;
use crate::telemetry::CallMetrics;

/// A longer list teaches nothing.
const LARGEST_LIST: usize = 2 << 20;

/// Reads the copy once the reply is over.
struct ListCopy {
    bytes: Vec<u8>,
    calls: Arc<CallMetrics>,
}

/// Counts a call that is being forwarded, if anyone can read the count. Its response has to go through what this returns.
pub fn count(
    calls: Option<&Arc<CallMetrics>>,
    message: Option<&Message>,
    decision: Option<&Decision>,
) -> impl FnOnce(Response<Body>) -> Response<Body> + use<> {
    calls.inspect(|calls| calls.count(message, decision, true));
    let learner = calls.filter(|calls| {
        message.and_then(Message::method) == Some("tools/list") && calls.wants_a_list()
    });
    let learner = learner.cloned();
    move |response| {
        let Some(calls) = learner else {
            return response;
        };
        let mut copy = ListCopy {
            bytes: Vec::new(),
            calls,
        };
        response.map(|body| Body::new(body.inspect_frame(move |frame| copy.add(frame.data_ref()))))
    }
}

impl ListCopy {
    fn add(&mut self, data: Option<&bytes::Bytes>) {
        if let Some(data) = data
            && self.bytes.len() + data.len() <= LARGEST_LIST
        {
            self.bytes.extend_from_slice(data);
        }
    }
}

impl Drop for ListCopy {
    fn drop(&mut self) {
        let bytes = std::mem::take(&mut self.bytes);
        let calls = Arc::clone(&self.calls);
        let learn = move || {
            let answer = answer_in(&bytes).unwrap_or_default();
            let tools = answer["result"]["tools"].as_array().into_iter().flatten();
            calls.add_tools(tools.filter_map(|tool| tool["name"].as_str()));
        };
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn_blocking(learn);
        }
    }
}
