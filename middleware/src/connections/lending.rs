//! Finds the credential for one request, and acts on what the upstream makes of it.

use std::sync::Arc;

use http::HeaderName;

use super::record::Stored;
use super::renewal::Cause;
use super::{ConnectionState, Connector, Owner, store_failed};
use crate::base::clock;
use crate::mcp::refusal::Refusal;
use crate::store::ErrorKind;

/// For how many seconds after a refresh that a 401 caused, another 401 causes none.
const FORCED_PACE: u64 = 5 * 60;

/// What a caller has for a route.
pub(crate) enum Lookup {
    Found(Lent),
    /// There is no credential to send. Holds the state of the connection, if there is one.
    Absent(Option<ConnectionState>),
}

/// A caller's credential, as one request has it.
#[derive(Clone)]
pub(crate) struct Lent {
    connector: Connector,
    stored: Arc<Stored>,
    is_seat: bool,
}

impl Connector {
    /// Returns the credential of `owner`, refreshed if that is due. A cached one costs no I/O. The
    /// error is an outage.
    pub(crate) async fn lend(&self, owner: Owner<'_>, is_seat: bool) -> Result<Lookup, Refusal> {
        let key = owner.record_key(&self.0.route);
        let mut stored = match self.0.records.cached(&key).await {
            Ok(Some(stored)) if stored.binding == self.0.binding => stored,
            Err(error) if error.kind() != ErrorKind::Damaged => return Err(store_failed(error)),
            _ => return Ok(Lookup::Absent(None)),
        };
        if stored.is_due() && !self.0.is_read_only {
            match Box::pin(self.renew(&key, &stored, Cause::Due)).await? {
                Some(latest) => stored = Arc::new(latest),
                None => return Ok(Lookup::Absent(None)),
            }
        }
        if stored.is_expired() {
            match stored.state() {
                ConnectionState::Connected if self.0.is_read_only => {}
                ConnectionState::Connected => return Err(self.outage()),
                state => return Ok(Lookup::Absent(Some(state))),
            }
        }
        Ok(Lookup::Found(Lent {
            connector: self.clone(),
            stored,
            is_seat,
        }))
    }

    /// Checks that a call of `owner` would find a credential. `is_seat` chooses the advice.
    ///
    /// # Errors
    ///
    /// Fails with the refusal that the call would get.
    pub async fn check(&self, owner: Owner<'_>, is_seat: bool) -> Result<(), Refusal> {
        match self.lend(owner, is_seat).await? {
            Lookup::Found(_) => Ok(()),
            Lookup::Absent(state) => Err(self.not_connected(state, is_seat)),
        }
    }

    /// Returns the refusal that tells a caller why they have no usable connection, and where to get
    /// one.
    pub(crate) fn not_connected(&self, state: Option<ConnectionState>, is_seat: bool) -> Refusal {
        let title = &self.0.title;
        let why = match state {
            Some(ConnectionState::Refused) => {
                format!("{title} refused the key or token of your account there.")
            }
            Some(_) => format!("Your connection to {title} has expired."),
            None => format!("{title} acts with your own account, and you have not connected one."),
        };
        let again = if state.is_some() { " again" } else { "" };
        let fix = match self.page_for(is_seat) {
            Some(page) => format!("Open {page} and connect it{again}, then repeat the call."),
            None => "Ask the operator to store a key with `seatgate connection set`.".to_owned(),
        };
        Refusal::NotConnected(format!("{why} {fix}"))
    }

    /// Returns the page at which a caller can connect. A seat cannot sign in to one.
    pub(super) fn page_for(&self, is_seat: bool) -> Option<String> {
        if is_seat { None } else { self.account_page() }
    }

    fn outage(&self) -> Refusal {
        Refusal::ThirdPartyUnavailable(format!(
            "The token for {} cannot be refreshed now. Your connection is kept: try again shortly.",
            self.0.title
        ))
    }
}

impl Lent {
    pub fn expose(&self) -> &str {
        &self.stored.secret
    }

    pub fn header(&self) -> Option<&HeaderName> {
        self.connector.0.header.as_ref()
    }

    pub fn is_expiring(&self) -> bool {
        self.stored.is_due() || self.stored.is_expired()
    }

    /// Whether this credential has replaced that of `other`.
    pub fn supersedes(&self, other: &Self) -> bool {
        if self.stored.id == other.stored.id {
            return self.stored.renewals > other.stored.renewals;
        }
        self.stored.connected_at >= other.stored.connected_at
    }

    /// Notes that the upstream has accepted the credential, which lifts an earlier refusal.
    pub fn accepted(&self) {
        // The second's delay bounds the writes for an upstream that refuses every other call.
        if self.stored.refused_at.is_some_and(|at| at < clock::unix()) {
            let lent = self.clone();
            tokio::spawn(async move { lent.mark(None).await });
        }
    }

    /// Acts on the upstream's 401: it refreshes the token if that may help, and otherwise marks the
    /// connection. The credential stays, since an upstream that is broken may refuse everyone.
    pub async fn refused(&self) -> Refusal {
        let connector = &self.connector;
        if let Some(grant) = &self.stored.grant
            && grant.forced_at.saturating_add(FORCED_PACE) <= clock::unix()
            && !connector.0.is_read_only
        {
            let key = self.stored.record_key();
            let latest = connector.renew(&key, &self.stored, Cause::Refused);
            match latest.await {
                Err(outage) => return outage,
                Ok(None) => return connector.not_connected(None, self.is_seat),
                Ok(Some(latest)) if !latest.has_secret_of(&self.stored) => {
                    return Refusal::ThirdPartyUnavailable(format!(
                        "{} refused an old token, and there is a new one now. Repeat the call.",
                        connector.0.title
                    ));
                }
                Ok(Some(latest)) => {
                    let can_refresh = latest.grant.is_some_and(|grant| grant.can_refresh());
                    if can_refresh && latest.refused_at.is_none() {
                        return connector.outage();
                    }
                }
            }
        }
        if self.stored.refused_at.is_none() {
            self.mark(Some(clock::unix())).await;
        }
        connector.not_connected(Some(ConnectionState::Refused), self.is_seat)
    }

    /// Resolves when the caller no longer has a connection for the route.
    pub async fn removed(&self) {
        let settings = &self.connector.0;
        let key = self.stored.record_key();
        loop {
            let changed = settings.store.changed();
            if let Ok(None) = settings.records.cached(&key).await {
                return;
            }
            changed.await;
        }
    }

    /// Sets or lifts the mark of a refusal, unless the credential has been replaced. The mark only
    /// informs the person, so a write that fails or conflicts is not repeated.
    async fn mark(&self, refused_at: Option<u64>) {
        if let Ok(Some(mut read)) = self.connector.read(&self.stored.record_key()).await
            && read.record.has_secret_of(&self.stored)
            && read.record.refused_at.is_some() != refused_at.is_some()
            && !read.record.is_expired()
        {
            read.record.refused_at = refused_at;
            drop(self.connector.0.records.replace(&read).await);
        }
    }
}
