//! What each tool of Knowledge Base may do without reaching another tenant.
//!
//! The tools are those of npm `neo.mjs` 13.1. `docs/knowledge-base.md` has the same table, and a test compares the two.

use super::arguments::Arguments;
use super::memory_core::ToolRule::{self, Confine, Pass, Refuse};
use crate::mcp::refusal::Refusal;

const SHOWS_HOST: ToolRule = Refuse("shows the server's paths and processes");

const INGEST_SOURCE_FILES: &[&str] = &[
    "tenantId",
    "repoSlug",
    "visibility",
    "files",
    "deleted",
    "manifestSnapshot",
    "baseRevision",
    "headRevision",
];

pub(super) const TOOLS: [(&str, ToolRule); 13] = [
    // These read the caller's documents, and those of the tenant `neo-shared`.
    ("query_documents", Pass(&["query", "type", "limit"])),
    ("list_documents", Pass(&["limit", "offset"])),
    ("get_document_by_id", Pass(&["id"])),
    (
        "ingest_source_files",
        Confine(INGEST_SOURCE_FILES, own_tenant),
    ),
    // These show nothing that a caller has uploaded.
    ("get_class_hierarchy", Pass(&["root"])),
    ("healthcheck", Pass(&[])),
    ("get_mcp_tool_handbook", Pass(&["toolId"])),
    // Its search is filtered, but it then reads from the server's disk each path that the question names, or that
    // an upload names as a base class.
    (
        "ask_knowledge_base",
        Refuse("answers from files on the server's disk, which the caller can choose"),
    ),
    (
        "manage_knowledge_base",
        Refuse("rebuilds or deletes every user's documents"),
    ),
    ("list_agent_faqs", Refuse("shows other users' questions")),
    (
        "get_ingestion_progress",
        Refuse("shows other users' uploads"),
    ),
    ("get_deployment_state_snapshot", SHOWS_HOST),
    ("inspect_deployment", SHOWS_HOST),
];

/// Refuses a `tenantId` that is not the caller.
fn own_tenant(call: &mut Arguments<'_>) -> Result<(), Refusal> {
    match call.text("tenantId")? {
        Some(tenant) if tenant.strip_prefix('@').unwrap_or(&tenant) != call.user() => {
            let cause = "that `tenantId` is another user's. Leave it out";
            Err(Refusal::CrossesTenants(cause.into()))
        }
        _ => Ok(()),
    }
}
