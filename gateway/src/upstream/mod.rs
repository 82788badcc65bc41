//! The MCP servers behind the routes. Each kind is a tower `Service`.

pub(crate) mod http;
