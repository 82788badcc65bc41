//! Helpers for a proxy or client around the layers, which has to read a URL or a reply as they do.

pub use crate::base::address::is_public;
pub use crate::base::body::{Framed, is_event_stream};
pub use crate::base::headers::{is_sign_in_cookie, is_spelling_of};
pub use crate::base::resource::is_loopback;
pub use crate::base::share::{Holder, Pool, Share, client_network, refused_sender};
pub use crate::gate::{Admitted, BufferPermit, CallerBudget};
pub use crate::layers::stamp::is_stamp;
pub use crate::layers::tool_lock::ToolsVersion;
pub use crate::mcp::lost_session::says_session_is_lost;
pub use crate::mcp::{json, method, protocol, sse};
#[cfg(any(feature = "oidc", feature = "gitlab", feature = "github"))]
pub use crate::outbound::{
    http::{certificate_error, http_client_builder, root_cause},
    tls::tls_trusting,
};
pub use crate::stage::connection::ClientConnection;
