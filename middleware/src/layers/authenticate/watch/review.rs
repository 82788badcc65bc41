//! Judges an open response again when the rules, or the caller's groups, change.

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

/// A request up to this size is copied out of the budget for bodies. Of a larger one only the names are kept.
const LARGEST_KEPT: usize = 4096;

pub(super) struct PolicyRecheck {
    /// `None` for a GET.
    request: Option<Request>,
    judged: PolicyContext,
    listener: Option<ListeningStream>,
}

enum Request {
    Whole(Message),
    /// Without its arguments.
    Named(Message),
}

#[derive(Clone)]
struct PolicyContext {
    policies: Policies,
    caller: Identity,
}

/// A stream that only waits for news.
struct ListeningStream {
    /// Events of our own for it.
    events: mpsc::Sender<String>,
    /// What filters its news.
    view: Arc<ArcSwap<PolicyContext>>,
}

impl PolicyRecheck {
    /// `policies` have let `caller` send `request`.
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

    /// Returns the events to put into a listening stream, and the filter for one that names resources.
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

    /// `Err` holds why the response must end. It may be cancelled, and then starts over.
    pub async fn check(
        &mut self,
        policies: &Policies,
        caller: &Identity,
    ) -> Result<(), &'static str> {
        let is_regrouped = !policies.is_empty() && caller.groups() != self.judged.caller.groups();
        if !is_regrouped && policies.are_the_same_as(&self.judged.policies) {
            return Ok(());
        }
        let verdict = match &self.request {
            Some(Request::Whole(message)) => policies.judge(caller, message, &mut None).await,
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
                // A full queue already says as much.
                drop(listener.events.try_send(news));
            }
        }
        match verdict {
            Err(refusal) => Err(refusal.reason()),
            // What its session has subscribed to is not known here. Its client opens another, under the new rules.
            Ok(()) if self.request.is_none() => Err("rules-changed"),
            Ok(()) => Ok(()),
        }
    }

    /// That the lists have changed, as far as the listener asked to hear it, and why its stream ends.
    fn news(&self, refusal: Option<&Refusal>) -> String {
        let request = self.subscription();
        let params = request
            .and_then(Message::id)
            .map_or_else(String::new, |id| {
                format!(
                    r#","params":{{"_meta":{{"io.modelcontextprotocol/subscriptionId":{id}}}}}"#
                )
            });
        let changes = LIST_CHANGES
            .iter()
            .filter(|(flag, _)| request.is_none() || self.wanted(flag) == Some("true"))
            .map(|(_, method)| {
                format!(
                    r#"{{"jsonrpc":"2.0","method":{}{params}}}"#,
                    Value::from(*method)
                )
            });
        let ending = refusal.map(|refusal| refusal.to_json(request));
        changes
            .chain(ending)
            .map(|message| sse::message(&message))
            .collect()
    }

    fn subscription(&self) -> Option<&Message> {
        match &self.request {
            Some(Request::Whole(message)) => Some(message),
            Some(Request::Named(_)) | None => None,
        }
    }

    /// A member of the filter that a `subscriptions/listen` sent.
    fn wanted(&self, name: &'static str) -> Option<&str> {
        let filter = json::alike(self.subscription()?.params()?, "notifications").next()?;
        json::alike(filter, name).next()
    }
}
