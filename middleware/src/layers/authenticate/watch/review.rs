//! Judges an open response again when the rules, or the caller's groups or scopes, change.

use std::sync::Arc;

use arc_swap::ArcSwap;
use serde_json::Value;
use tokio::sync::mpsc;

use crate::identity::Identity;
use crate::mcp::message::Message;
use crate::mcp::method::{LIST_CHANGES, LISTEN};
use crate::mcp::refusal::Refusal;
use crate::mcp::reply::Rewrite;
use crate::mcp::{json, sse};
use crate::policy::filter::Filter;
use crate::policy::policies::Policies;

/// A request up to this size is copied out of the budget for bodies. Of a larger one only the names
/// are kept.
const LARGEST_KEPT: usize = 4096;

/// What is needed to judge one open response again.
pub(super) struct PolicyRecheck {
    /// The request's message, or `None` for a GET.
    request: Option<Request>,
    /// The policies and the identity with which the request was last judged.
    judged: PolicyContext,
    listener: Option<ListeningStream>,
}

enum Request {
    Whole(Message),
    /// Only the message's id, method and name.
    Named(Message),
}

#[derive(Clone)]
struct PolicyContext {
    policies: Policies,
    caller: Identity,
}

/// A stream that only waits for notifications.
struct ListeningStream {
    /// Adds the gate's own events to the stream.
    events: mpsc::Sender<String>,
    /// The policies and the identity by which the stream's notifications are filtered.
    view: Arc<ArcSwap<PolicyContext>>,
}

impl PolicyRecheck {
    /// Starts from the fact that `policies` have let `caller` send `request`.
    pub fn new(request: Option<&Message>, policies: &Policies, caller: &Identity) -> Self {
        let request = request.map(|message| {
            if message.as_bytes().len() <= LARGEST_KEPT {
                Request::Whole(message.detached())
            } else if message.method() == Some(LISTEN) {
                Request::Whole(message.clone())
            } else {
                Request::Named(message.stub())
            }
        });
        Self {
            request,
            judged: PolicyContext {
                policies: policies.clone(),
                caller: caller.clone(),
            },
            listener: None,
        }
    }

    /// Returns the events to put into a listening stream, and the filter for one that names
    /// resources.
    pub fn listen(&mut self) -> (mpsc::Receiver<String>, Option<Rewrite<Filter>>) {
        let (events, receiver) = mpsc::channel(2);
        let view = Arc::new(ArcSwap::from_pointee(self.judged.clone()));
        self.listener = Some(ListeningStream {
            events,
            view: Arc::clone(&view),
        });
        let filter = self.wanted("resourceSubscriptions").map(|_| {
            Filter::for_news(move |target| {
                let view = view.load();
                view.policies.lists(&view.caller, target)
            })
        });
        (receiver, filter)
    }

    /// Judges the request again if `policies` or the rights of `caller` have changed. The error
    /// says why the response must end. Cancelling this future loses nothing, since the next call
    /// starts over.
    pub async fn check(
        &mut self,
        policies: &Policies,
        caller: &Identity,
    ) -> Result<(), &'static str> {
        let has_new_rights = !policies.is_empty() && !caller.has_rights_of(&self.judged.caller);
        if !has_new_rights && policies.are_the_same_as(&self.judged.policies) {
            return Ok(());
        }
        let verdict = match &self.request {
            Some(Request::Whole(message)) => {
                match policies.judge(caller, message, &mut None).await {
                    // Approval is needed to start a call, and this one is already running.
                    Err(Refusal::ApprovalRequired(_)) => Ok(()),
                    verdict => verdict,
                }
            }
            Some(Request::Named(stub)) => {
                if policies.still_allow(caller, stub, &self.judged.policies, &self.judged.caller) {
                    Ok(())
                } else {
                    Err(Refusal::DeniedByPolicy)
                }
            }
            None => Ok(()),
        };
        self.judged = PolicyContext {
            policies: policies.clone(),
            caller: caller.clone(),
        };
        if let Some(listener) = &self.listener {
            listener.view.store(Arc::new(self.judged.clone()));
            let news = self.news(verdict.as_ref().err());
            if !news.is_empty() {
                // If the queue is full, it already holds the same notifications.
                drop(listener.events.try_send(news));
            }
        }
        match verdict {
            Err(refusal) => Err(refusal.reason()),
            // The subscriptions behind a GET stream are not known here. Its client opens another
            // stream, which follows the new rules.
            Ok(()) if self.request.is_none() => Err("rules-changed"),
            Ok(()) => Ok(()),
        }
    }

    /// Returns the events for a listening stream whose rules have changed: the `list_changed`
    /// notifications that its client asked for, and then the error for `refusal`.
    fn news(&self, refusal: Option<&Refusal>) -> String {
        let request = self.subscription();
        let params = match request.and_then(Message::id) {
            Some(id) => format!(
                r#","params":{{"_meta":{{"io.modelcontextprotocol/subscriptionId":{id}}}}}"#
            ),
            None => String::new(),
        };
        let mut events = String::new();
        for (flag, method) in &LIST_CHANGES {
            if request.is_none() || self.wanted(flag) == Some("true") {
                let method = Value::from(*method);
                let notification = format!(r#"{{"jsonrpc":"2.0","method":{method}{params}}}"#);
                events.push_str(&sse::message(&notification));
            }
        }
        if let Some(refusal) = refusal {
            events.push_str(&sse::message(&refusal.to_json(request)));
        }
        events
    }

    fn subscription(&self) -> Option<&Message> {
        match &self.request {
            Some(Request::Whole(message)) => Some(message),
            Some(Request::Named(_)) | None => None,
        }
    }

    /// Returns the member `name` of the filter that a `subscriptions/listen` sent.
    fn wanted(&self, name: &'static str) -> Option<&str> {
        let filter = json::alike(self.subscription()?.params()?, "notifications").next()?;
        json::alike(filter, name).next()
    }
}
