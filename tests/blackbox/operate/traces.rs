//! Spans, as an OTLP receiver gets them.

use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::common::v1::any_value::Value::StringValue;
use prost::Message;
use rustix::process::Signal;
use serde_json::json;

use super::exit_status;
use crate::gateway::SEATS;
use crate::support::*;

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn text<'a>(attributes: &'a [KeyValue], key: &str) -> &'a str {
    match attributes
        .iter()
        .find(|pair| pair.key == key)
        .and_then(|pair| pair.value.as_ref()?.value.as_ref())
    {
        Some(StringValue(text)) => text,
        _ => "",
    }
}

#[tokio::test]
async fn a_span_continues_the_clients_trace_to_the_upstream_over_http_and_grpc() {
    for (protocol, framing) in [("http/protobuf", 0), ("grpc", 5)] {
        let batches = Arc::new(Mutex::new(Vec::new()));
        let received = Arc::clone(&batches);
        let collect = async move |body: Bytes| {
            received.lock().unwrap().extend(
                ExportTraceServiceRequest::decode(&body[framing..])
                    .unwrap()
                    .resource_spans,
            );
            (
                [("content-type", "application/grpc"), ("grpc-status", "0")],
                vec![0; framing],
            )
        };
        let receiver = serve(|_| axum::Router::new().fallback(collect)).await;
        let upstream = Upstream::start().await;
        let folder = Folder::with_config(&(upstream.route() + SEATS));
        let token = folder.mint("alice").await;
        let variables = [
            ("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url.as_str()),
            ("OTEL_EXPORTER_OTLP_PROTOCOL", protocol),
        ];
        let mut gateway = folder
            .start(folder.command(&["serve"]).envs(variables))
            .await;

        let parent = |span: &str| format!("00-{TRACE}-{}-01", span.repeat(16));
        let call = |body| {
            send(
                post(&gateway.mcp(), body)
                    .bearer_auth(&token)
                    .header("traceparent", parent("a")),
            )
        };
        call(tool_call("search", json!({"query": "argument-secret"}))).await;
        let handed_on = upstream.last().header("traceparent");
        call(tool_call("post", json!({"from": 1}))).await;
        call(rpc(
            "tools/list",
            json!({"_meta": {"traceparent": parent("b")}}),
        ))
        .await;
        gateway.signal(Signal::TERM);
        assert_eq!(exit_status(&mut gateway).await, Some(0));

        let batches = batches.lock().unwrap();
        assert_eq!(
            text(
                &batches[0].resource.as_ref().unwrap().attributes,
                "service.name"
            ),
            "seatgate"
        );
        let spans = || {
            batches
                .iter()
                .flat_map(|batch| &batch.scope_spans)
                .flat_map(|scope| &scope.spans)
        };
        let named = |name: &str| {
            spans()
                .find(|span| span.name == name)
                .unwrap_or_else(|| panic!("no span {name}: {batches:?}"))
        };
        let search = named("tools/call search");
        assert_eq!(
            (hex(&search.trace_id), hex(&search.parent_span_id)),
            (TRACE.to_owned(), "a".repeat(16))
        );
        assert_eq!(handed_on, format!("00-{TRACE}-{}-01", hex(&search.span_id)));
        let conventions = ["mcp.method.name", "gen_ai.tool.name", "jsonrpc.request.id"]
            .map(|key| text(&search.attributes, key));
        assert_eq!(conventions, ["tools/call", "search", "1"]);
        assert_eq!(
            text(&named("tools/call post").attributes, "error.type"),
            "identity-spoof"
        );
        assert_eq!(hex(&named("tools/list").parent_span_id), "b".repeat(16));
        let all = format!("{batches:?}");
        assert!(
            !all.contains(&token) && !all.contains("argument-secret") && !all.contains("alice")
        );
    }
}
