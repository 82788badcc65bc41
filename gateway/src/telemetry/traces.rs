//! One span per request, in the MCP semantic conventions, exported over OTLP.

use std::collections::HashMap;
use std::time::Duration;

use http::{HeaderMap, HeaderValue, Method, Request, Response};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{TraceContextExt, TracerProvider};
use opentelemetry_otlp::tonic_types::transport::ClientTlsConfig;
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use seatgate::util::method::PROMPTS_GET;
use seatgate::util::protocol::VERSION_HEADER;
use seatgate::{Message, Refusal};
use tracing::field::Empty;
use tracing::{Level, Span, Subscriber};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::registry::LookupSpan;

/// Only spans of this target are exported. They are never entered, so no log line ends up in a trace.
const TARGET: &str = "mcp_request";
const CONTEXT_HEADERS: [&str; 2] = ["traceparent", "tracestate"];
const LONGEST_ATTRIBUTE: usize = 128;

pub struct Tracing(SdkTracerProvider);

impl Tracing {
    /// OpenTelemetry's specification has a value that cannot be used ignored, with one of `warnings`.
    pub(super) fn from_environment(warnings: &mut Vec<String>) -> Option<Self> {
        let var = |name: &str| {
            std::env::var(name)
                .ok()
                .filter(|value| !value.trim().is_empty())
        };
        let otlp = |name: &str| {
            var(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
                .or_else(|| var(&format!("OTEL_EXPORTER_OTLP_{name}")))
        };
        if var("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
            return None;
        }
        let exporters = var("OTEL_TRACES_EXPORTER")
            .unwrap_or_default()
            .to_lowercase();
        let names = || exporters.split(',').map(str::trim);
        for name in names().filter(|name| !matches!(*name, "" | "otlp" | "none")) {
            warnings.push(format!(
                "{name:?} in OTEL_TRACES_EXPORTER is ignored: set it to otlp or none"
            ));
        }
        let is_named = |wanted| names().any(|name| name == wanted);
        if !is_named("otlp") && (is_named("none") || otlp("ENDPOINT").is_none()) {
            return None;
        }
        let exporter = match otlp("PROTOCOL")
            .unwrap_or_default()
            .trim()
            .to_lowercase()
            .as_str()
        {
            "grpc" if otlp("ENDPOINT").is_some_and(|url| url.starts_with("https:")) => {
                let tls = ClientTlsConfig::new().with_native_roots();
                SpanExporter::builder()
                    .with_tonic()
                    .with_protocol(Protocol::Grpc)
                    .with_tls_config(tls)
                    .build()
            }
            "grpc" => SpanExporter::builder()
                .with_tonic()
                .with_protocol(Protocol::Grpc)
                .build(),
            protocol => {
                if !matches!(protocol, "" | "http/protobuf") {
                    warnings.push(format!(
                        "{protocol:?} in OTEL_EXPORTER_OTLP_PROTOCOL is ignored: http/protobuf is used"
                    ));
                }
                SpanExporter::builder()
                    .with_http()
                    .with_protocol(Protocol::HttpBinary)
                    .build()
            }
        };
        let failed = |error| {
            warnings.push(format!(
                "no traces are exported: check the OTEL_* variables: {error}"
            ))
        };
        let exporter = exporter.map_err(failed).ok()?;
        let named = var("OTEL_SERVICE_NAME").is_some()
            || var("OTEL_RESOURCE_ATTRIBUTES")
                .is_some_and(|attributes| attributes.contains("service.name="));
        let resource = if named {
            Resource::builder()
        } else {
            Resource::builder().with_service_name("seatgate")
        };
        Some(Self(
            SdkTracerProvider::builder()
                .with_resource(resource.build())
                .with_batch_exporter(exporter)
                .build(),
        ))
    }

    pub(super) fn layer<S: Subscriber + for<'a> LookupSpan<'a>>(&self) -> impl Layer<S> + use<S> {
        let spans = tracing_opentelemetry::layer().with_tracer(self.0.tracer("seatgate"));
        let spans = spans
            .with_location(false)
            .with_threads(false)
            .with_target(false)
            .with_tracked_inactivity(false);
        spans.with_filter(Targets::new().with_target(TARGET, Level::INFO))
    }

    /// Sends what is still buffered.
    pub async fn finish(self) {
        let flush = tokio::task::spawn_blocking(move || {
            self.0.shutdown_with_timeout(Duration::from_secs(3))
        });
        if let Ok(Err(error)) = flush.await {
            tracing::warn!(%error, "the last spans were not exported");
        }
    }
}

/// The span of one request. It ends when the last clone is dropped.
#[derive(Clone)]
pub struct Trace(Span);

impl Trace {
    pub fn start<B>(request: &Request<B>, route: &str) -> Self {
        let known = [
            Method::GET,
            Method::POST,
            Method::DELETE,
            Method::OPTIONS,
            Method::HEAD,
        ]
        .contains(request.method());
        let method = if known {
            request.method().as_str()
        } else {
            "_OTHER"
        };
        let span = tracing::info_span!(
            target: TARGET,
            parent: None,
            "request",
            otel.name = format!("{method} {route}"),
            otel.kind = "server",
            otel.status_code = Empty,
            http.request.method = method,
            http.route = route,
            network.transport = "tcp",
            network.protocol.name = "http",
        );
        let trace = Self(span);
        trace.set_text(
            "mcp.protocol.version",
            request
                .headers()
                .get(VERSION_HEADER)
                .and_then(|value| value.to_str().ok()),
        );
        trace.continue_from(|name| Some(request.headers().get(name)?.to_str().ok()?.to_owned()));
        trace
    }

    /// Describes the message, and makes this span the parent of the upstream's.
    pub fn forward(&self, message: Option<&Message>, headers: &mut HeaderMap) {
        if let Some(message) = message {
            self.describe(message);
        }
        let mut context: HashMap<String, String> = HashMap::new();
        TraceContextPropagator::new().inject_context(&self.0.context(), &mut context);
        for name in CONTEXT_HEADERS {
            headers.remove(name);
            if let Some(value) = context
                .get(name)
                .filter(|value| !value.is_empty())
                .and_then(|value| HeaderValue::from_str(value).ok())
            {
                headers.insert(name, value);
            }
        }
    }

    pub fn answer<B>(&self, response: &Response<B>) {
        if let Some(message) = response.extensions().get::<Message>() {
            self.describe(message);
        }
        let status = response.status();
        let refusal = response.extensions().get::<Refusal>();
        self.0
            .set_attribute("http.response.status_code", i64::from(status.as_u16()));
        self.set_text(
            "error.type",
            refusal
                .map(Refusal::reason)
                .or_else(|| status.is_server_error().then(|| status.as_str())),
        );
        if status.is_server_error() {
            self.0.record("otel.status_code", "error");
        }
    }

    /// Leaves out arguments, resource URIs and session ids, which can hold secrets.
    fn describe(&self, message: &Message) {
        let Some(method) = message.method() else {
            return;
        };
        let prompt = message.name().filter(|_| method == PROMPTS_GET);
        let name = message
            .tool()
            .or(prompt)
            .map_or_else(|| cut(method), |target| format!("{method} {}", cut(target)));
        self.0.record("otel.name", name);
        self.set_text("mcp.method.name", Some(method));
        self.set_text(
            "jsonrpc.request.id",
            message.id().map(|id| id.trim_matches('"')),
        );
        self.set_text(
            "gen_ai.operation.name",
            message.tool().map(|_| "execute_tool"),
        );
        self.set_text("gen_ai.tool.name", message.tool());
        self.set_text("gen_ai.prompt.name", prompt);

        // MCP clients carry the context in the message, where it names the call and not just the HTTP request.
        #[derive(serde::Deserialize)]
        struct Params {
            _meta: Meta,
        }
        #[derive(serde::Deserialize)]
        struct Meta {
            traceparent: String,
            tracestate: Option<String>,
        }
        if let Some(Params { _meta: meta }) = message
            .params()
            .and_then(|params| serde_json::from_str(params).ok())
        {
            self.continue_from(|name| {
                if name == "traceparent" {
                    Some(meta.traceparent.clone())
                } else {
                    meta.tracestate.clone()
                }
            });
        }
    }

    fn continue_from(&self, field: impl Fn(&str) -> Option<String>) {
        let fields = CONTEXT_HEADERS
            .into_iter()
            .filter_map(|name| Some((name.to_owned(), field(name)?)));
        let fields: HashMap<String, String> =
            fields.filter(|(_, value)| value.len() <= 512).collect();
        let parent = TraceContextPropagator::new().extract(&fields);
        if parent.span().span_context().is_valid() {
            // Fails only once the span has started, and then it has its parent.
            let _ = self.0.set_parent(parent);
        }
    }

    fn set_text(&self, key: &'static str, text: Option<&str>) {
        if let Some(text) = text {
            self.0.set_attribute(key, cut(text));
        }
    }
}

fn cut(text: &str) -> String {
    text.chars().take(LONGEST_ATTRIBUTE).collect()
}
