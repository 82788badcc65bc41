//! The one place where a call gets its caller.

use axum::http::request::Parts;
use rmcp::handler::server::tool::ToolCallContext;
use rmcp::model::{CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler, tool_handler};
use seatgate::graph::{Graph, Tenant};
use seatgate::{AntiSpoofLayer, Identity, Limits, Message, Refusal};
use serde_json::json;

use crate::memories::Memories;

#[derive(Clone)]
pub struct Server {
    pub graph: Graph,
    pub memories: Memories,
    /// The one caller on stdio. Over HTTP, each request brings its own.
    pub stdio_tenant: Option<Tenant>,
}

#[tool_handler(name = "memory-service")]
impl ServerHandler for Server {
    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        mut context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        match self.tenant(&request, &context) {
            Ok(tenant) => context.extensions.insert(tenant),
            Err(refusal) => {
                return Ok(
                    CallToolResult::error(vec![ContentBlock::text(refusal.to_string())]).into(),
                );
            }
        };
        Self::tool_router()
            .call(ToolCallContext::new(self, request, context))
            .await
    }
}

impl Server {
    fn tenant(
        &self,
        call: &CallToolRequestParams,
        context: &RequestContext<RoleServer>,
    ) -> Result<Tenant, Refusal> {
        if let Some(tenant) = &self.stdio_tenant {
            // Stdio has no gate in front, so the gate's guard runs here.
            let message =
                json!({"jsonrpc": "2.0", "id": 0, "method": "tools/call", "params": call});
            AntiSpoofLayer::default()
                .check(&Message::parse(message.to_string(), &Limits::default())?)?;
            return Ok(tenant.clone());
        }
        // A request that missed the gate fails. It never falls back to single-tenant mode.
        let identity = context
            .extensions
            .get::<Parts>()
            .and_then(|http| http.extensions.get::<Identity>());
        identity
            .cloned()
            .map(Tenant::from)
            .ok_or(Refusal::Misconfigured)
    }
}
