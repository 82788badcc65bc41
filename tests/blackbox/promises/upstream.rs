//! The kinds of upstream, and the ways in which one frames a reply.

use super::axis;

axis! {
    /// A kind of upstream. The first six are plain HTTP, and differ in how the reply is framed.
    Upstream {
        JsonWithLength,
        JsonChunked,
        JsonUntilClose,
        EventsWithLength,
        EventsChunked,
        EventsUntilClose,
        /// It sends not even the head of its reply until the call is done.
        NoHeadYet,
        /// It answers a call with 500, and the error page arrives late.
        LateErrorPage,
        /// Its route has `share_connections`.
        SharedConnections,
        Https,
        UnixSocket,
        Proxied,
        /// A server of revision 2024-11-05.
        Sse,
        Stdio,
        /// A stdio server with `per = "session"`.
        StdioPerSession,
    }
}

/// How the end of an HTTP body is marked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Framing {
    Length,
    Chunked,
    UntilClose,
}

impl Upstream {
    /// Returns the path of its route, which is also its path at the backend.
    pub fn path(self) -> String {
        format!("/{self:?}")
    }

    pub fn at(path: &str) -> Self {
        let mut all = Self::ALL.iter().copied();
        all.find(|kind| path.split('/').any(|part| part == format!("{kind:?}")))
            .unwrap_or_else(|| panic!("no upstream has the path {path}"))
    }

    /// Returns the `Transport`, or the way of connecting over HTTP, with which the gateway reaches it.
    pub fn reached_by(self) -> &'static str {
        match self {
            Self::JsonWithLength
            | Self::JsonChunked
            | Self::JsonUntilClose
            | Self::EventsWithLength
            | Self::EventsChunked
            | Self::EventsUntilClose
            | Self::NoHeadYet
            | Self::LateErrorPage
            | Self::SharedConnections
            | Self::Https => "Direct",
            Self::UnixSocket => "Socket",
            Self::Proxied => "Proxy",
            Self::Sse => "Sse",
            Self::Stdio | Self::StdioPerSession => "Program",
        }
    }

    /// Returns whether the gateway holds one conversation with it, and serves the sessions itself.
    pub fn is_bridged(self) -> bool {
        matches!(self, Self::Sse | Self::Stdio | Self::StdioPerSession)
    }

    pub fn framing(self) -> Framing {
        match self {
            Self::JsonWithLength
            | Self::EventsWithLength
            | Self::NoHeadYet
            | Self::LateErrorPage => Framing::Length,
            Self::JsonUntilClose | Self::EventsUntilClose => Framing::UntilClose,
            _ => Framing::Chunked,
        }
    }

    /// Returns whether it answers a call with an event stream.
    pub fn sends_events(self) -> bool {
        matches!(
            self,
            Self::EventsWithLength | Self::EventsChunked | Self::EventsUntilClose
        )
    }
}
