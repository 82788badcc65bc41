//! Exports one span for each request over OTLP, following the semantic conventions for MCP.

use std::collections::HashMap;
use std::time::Duration;

use http::{HeaderMap, HeaderValue, Method, Request, Response};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{TraceContextExt, TracerProvider};
use opentelemetry_otlp::tonic_types::transport::ClientTlsConfig;
use opentelemetry_otlp::{
    ExporterBuildError, Protocol, SpanExporter, WithExportConfig, WithTonicConfig,
};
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

/// Only spans of this target are exported. They are never entered, so no log line ends up in a
/// trace.
const TARGET: &str = "mcp_request";
const CONTEXT_HEADERS: [&str; 2] = ["traceparent", "tracestate"];
const LONGEST_ATTRIBUTE: usize = 128;
/// A longer `traceparent` or `tracestate` is ignored.
const LONGEST_CONTEXT: usize = 512;

/// The exporter of spans.
pub struct Tracing(SdkTracerProvider);

impl Tracing {
    /// Sets up the exporter that the `OTEL_*` variables ask for, if they ask for one.
    ///
    /// As OpenTelemetry specifies, a value that cannot be used is ignored and added to `warnings`.
    pub(super) fn from_environment(warnings: &mut Vec<String>) -> Option<Self> {
        if !is_export_wanted(warnings) {
            return None;
        }
        let exporter = match exporter(warnings) {
            Ok(exporter) => exporter,
            Err(error) => {
                warnings.push(format!(
                    "no traces are exported: check the OTEL_* variables: {error}"
                ));
                return None;
            }
        };
        let named = variable("OTEL_SERVICE_NAME").is_some()
            || variable("OTEL_RESOURCE_ATTRIBUTES")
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

    /// Returns the layer that hands the spans of requests to this exporter.
    pub(super) fn layer<S: Subscriber + for<'a> LookupSpan<'a>>(&self) -> impl Layer<S> + use<S> {
        let spans = tracing_opentelemetry::layer().with_tracer(self.0.tracer("seatgate"));
        let spans = spans
            .with_location(false)
            .with_threads(false)
            .with_target(false)
            .with_tracked_inactivity(false);
        spans.with_filter(Targets::new().with_target(TARGET, Level::INFO))
    }

    /// Exports the spans that are still buffered, for up to 3 s.
    pub async fn finish(self) {
        let flush = tokio::task::spawn_blocking(move || {
            self.0.shutdown_with_timeout(Duration::from_secs(3))
        });
        if let Ok(Err(error)) = flush.await {
            tracing::warn!(%error, "the last spans were not exported");
        }
    }
}

/// Returns the value of an environment variable. A blank value counts as unset.
fn variable(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?;
    (!value.trim().is_empty()).then_some(value)
}

/// Returns an OTLP setting, such as `ENDPOINT`. The variable for traces overrides the general one.
fn otlp_setting(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

/// Returns whether the variables name the OTLP exporter, or give an endpoint and do not turn it
/// off.
fn is_export_wanted(warnings: &mut Vec<String>) -> bool {
    if variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        return false;
    }
    let exporters = variable("OTEL_TRACES_EXPORTER").unwrap_or_default();
    let mut names_otlp = false;
    let mut names_none = false;
    for name in exporters.to_lowercase().split(',') {
        match name.trim() {
            "" => {}
            "otlp" => names_otlp = true,
            "none" => names_none = true,
            name => warnings.push(format!(
                "{name:?} in OTEL_TRACES_EXPORTER is ignored: set it to otlp or none"
            )),
        }
    }
    names_otlp || (!names_none && otlp_setting("ENDPOINT").is_some())
}

/// Builds the exporter for the configured protocol, which is gRPC or else protobuf over HTTP.
fn exporter(warnings: &mut Vec<String>) -> Result<SpanExporter, ExporterBuildError> {
    let protocol = otlp_setting("PROTOCOL").unwrap_or_default();
    let protocol = protocol.trim().to_lowercase();
    if protocol == "grpc" {
        let mut builder = SpanExporter::builder()
            .with_tonic()
            .with_protocol(Protocol::Grpc);
        if otlp_setting("ENDPOINT").is_some_and(|url| url.starts_with("https:")) {
            builder = builder.with_tls_config(ClientTlsConfig::new().with_native_roots());
        }
        return builder.build();
    }
    if !matches!(protocol.as_str(), "" | "http/protobuf") {
        warnings.push(format!(
            "{protocol:?} in OTEL_EXPORTER_OTLP_PROTOCOL is ignored: http/protobuf is used"
        ));
    }
    SpanExporter::builder()
        .with_http()
        .with_protocol(Protocol::HttpBinary)
        .build()
}

/// The span of one request. It ends when the last clone is dropped.
#[derive(Clone)]
pub struct Trace(Span);

impl Trace {
    /// Starts the span of `request`, as a child of the span that its `traceparent` header names.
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

    /// Records `message`, and sets the `headers` that make this span the parent of the upstream's.
    pub fn forward(&self, message: Option<&Message>, headers: &mut HeaderMap) {
        if let Some(message) = message {
            self.describe(message);
        }
        let mut context: HashMap<String, String> = HashMap::new();
        TraceContextPropagator::new().inject_context(&self.0.context(), &mut context);
        for name in CONTEXT_HEADERS {
            headers.remove(name);
            if let Some(value) = context.get(name)
                && !value.is_empty()
                && let Ok(value) = HeaderValue::from_str(value)
            {
                headers.insert(name, value);
            }
        }
    }

    /// Records the status of `response`, and the reason if it is a refusal.
    pub fn answer<B>(&self, response: &Response<B>) {
        if let Some(message) = response.extensions().get::<Message>() {
            self.describe(message);
        }
        let status = response.status();
        let refusal = response.extensions().get::<Refusal>();
        self.0
            .set_attribute("http.response.status_code", i64::from(status.as_u16()));
        if let Some(refusal) = refusal {
            self.set_text("error.type", Some(refusal.reason()));
        } else if status.is_server_error() {
            self.set_text("error.type", Some(status.as_str()));
        }
        if status.is_server_error() {
            self.0.record("otel.status_code", "error");
        }
    }

    /// Records the method, id and tool of `message`. Arguments, resource URIs and session ids are
    /// left out, because they can hold secrets.
    fn describe(&self, message: &Message) {
        let Some(method) = message.method() else {
            return;
        };
        let prompt = if method == PROMPTS_GET {
            message.name()
        } else {
            None
        };
        let name = match message.tool().or(prompt) {
            Some(target) => format!("{method} {}", cut(target)),
            None => cut(method),
        };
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

        // A context in `_meta` overrides that of the headers, since it belongs to this very call.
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

    /// Sets this span's parent from the W3C trace context whose fields `field` looks up, if it is
    /// valid.
    fn continue_from(&self, field: impl Fn(&str) -> Option<String>) {
        let mut fields = HashMap::new();
        for name in CONTEXT_HEADERS {
            if let Some(value) = field(name)
                && value.len() <= LONGEST_CONTEXT
            {
                fields.insert(name.to_owned(), value);
            }
        }
        let parent = TraceContextPropagator::new().extract(&fields);
        if parent.span().span_context().is_valid() {
            // This fails only if the span has started, and by then it has its parent.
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
