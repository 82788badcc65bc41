//! The MCP servers behind the routes. Each kind is a tower `Service`.

pub mod http;
