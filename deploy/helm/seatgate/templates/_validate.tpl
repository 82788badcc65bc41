{{/* Mistakes that need a better message than the schema could give. */}}
{{- define "seatgate.validate" -}}
{{- $v := .Values }}
{{- $memoryCore := eq $v.backend.kind "memory-core" }}

{{- if not $v.gateway.image }}
  {{- fail "gateway.image is empty: build deploy/Containerfile, push it and give its name" }}
{{- end }}
{{- if not $v.backend.image }}
  {{- fail "backend.image is empty: give your MCP server's image, or build deploy/memory-core/Containerfile" }}
{{- end }}
{{- if not (pick $v.config "seats" "oidc" "gitlab" "github" | values | compact) }}
  {{- fail "config has no credential source, so nobody could enter: add config.seats, oidc, gitlab or github" }}
{{- end }}

{{- $owners := dict "listen" "gateway.port" "admin_listen" "gateway.adminPort" "public_url" "publicUrl" "secret_file" "sharedSecret" "secret_env" "sharedSecret" "route" "route" }}
{{- range $key, $value := $owners }}
  {{- if hasKey $v.config $key }}
    {{- fail (printf "config.%s is the chart's to write: set %s instead" $key $value) }}
  {{- end }}
{{- end }}
{{- if hasKey $v.route "upstream" }}
  {{- fail "route.upstream is the chart's to write: set backend.port and backend.path instead" }}
{{- end }}
{{- if ne 3 (list (int $v.gateway.port) (int $v.gateway.adminPort) (int $v.backend.port) | uniq | len) }}
  {{- fail "gateway.port, gateway.adminPort and backend.port share one pod: make them all different" }}
{{- end }}

{{- if $memoryCore }}
  {{- range list "NEO_AUTH_ISSUER_URL" "NEO_AUTH_HOST" "NEO_AUTH_MODE" }}
    {{- if hasKey $v.backend.env . }}
      {{- fail (printf "backend.env.%s makes Memory Core refuse the gateway's requests: remove it, and name the provider under config" .) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- if gt (int $v.replicas) 1 }}
  {{- if $memoryCore }}
    {{- fail "each Memory Core has its own graph, so replicas would split users' data: set replicas to 1" }}
  {{- end }}
  {{- if not $v.sharedSecret.name }}
    {{- fail "replicas would refuse each other's sessions: set sharedSecret.name to a Secret with 32 random bytes" }}
  {{- end }}
  {{- if and $v.persistence.enabled (not $v.persistence.existingClaim) }}
    {{- fail "replicas cannot share the chart's volume: set persistence.enabled to false, or persistence.existingClaim to a ReadWriteMany claim" }}
  {{- end }}
{{- end }}

{{- with $v.config.sign_in }}
  {{- if not (pick $v.config "oidc" "gitlab" "github" | values | compact) }}
    {{- fail "config.sign_in has no provider to sign in at: add config.oidc, gitlab or github" }}
  {{- end }}
  {{- if not (regexMatch "^(https://|http://(localhost|127\\.0\\.0\\.1|\\[::1\\])(:[0-9]+)?(/|$))" $v.publicUrl) }}
    {{- fail "browsers come to the gateway to sign in: set publicUrl to its https URL" }}
  {{- end }}
  {{- if not $v.sharedSecret.name }}
    {{- fail "a restart would sign everyone out: set sharedSecret.name to a Secret with 32 random bytes" }}
  {{- end }}
  {{- if not (or .client_secret_file .client_secret_env) }}
    {{- fail "config.sign_in needs the application's secret: list its Secret in gateway.secrets, and set client_secret_file to /run/secrets/<Secret>/<key>" }}
  {{- end }}
  {{- $path := splitList "/" (.client_secret_file | default "") }}
  {{- if and (hasPrefix "/run/secrets/" (join "/" $path)) (not $v.gateway.volumeMounts) }}
    {{- if not (has (index $path 3) (include "seatgate.gatewaySecrets" $ | fromJsonArray)) }}
      {{- fail (printf "config.sign_in.client_secret_file is not mounted: add %s to gateway.secrets" (index $path 3)) }}
    {{- end }}
  {{- end }}
  {{- $hasState := include "seatgate.hasState" $ }}
  {{- $store := .store | default (empty $hasState | ternary "redis" "/var/lib/seatgate/grants.sqlite") }}
  {{- if eq $store "redis" }}
    {{- if not $v.config.redis }}
      {{- fail "grants need a place that lasts and that every replica shares: add config.redis, or keep them on the volume of one replica with persistence.enabled" }}
    {{- end }}
  {{- else if gt (int $v.replicas) 1 }}
    {{- fail "replicas cannot share a file of grants: add config.redis, and drop config.sign_in.store" }}
  {{- else }}
    {{- $lasts := and $hasState (hasPrefix "/var/lib/seatgate/" (clean $store)) }}
    {{- range $v.gateway.volumeMounts }}
      {{- $lasts = or $lasts (hasPrefix (print (clean .mountPath) "/") (clean $store)) }}
    {{- end }}
    {{- if not $lasts }}
      {{- fail "config.sign_in.store is on no volume: drop it, or name a file below one of gateway.volumeMounts" }}
    {{- end }}
  {{- end }}
{{- end }}

{{- $pins := $v.config.user_pins }}
{{- if and (hasKey $v.config "user_pins") (not (kindIs "string" $pins)) }}
  {{- fail "config.user_pins must be text: YAML reads a bare off as false, so put it in quotes" }}
{{- end }}
{{- if and $pins (gt (int $v.replicas) 1) (not (has $pins (list "redis" "off"))) }}
  {{- fail "replicas cannot share a file of user pins: add config.redis, and drop config.user_pins" }}
{{- end }}
{{- $hasProvider := pick $v.config "oidc" "gitlab" "github" | keys }}
{{- if and $hasProvider (not (or $pins $v.config.redis (include "seatgate.hasState" .))) }}
  {{- fail "user pins need a place that lasts and that every replica shares: add config.redis, or run one replica with persistence.enabled" }}
{{- end }}

{{- if and $v.ingress.enabled (not (regexMatch "^https?://[^/]+/?$" $v.publicUrl)) }}
  {{- fail "the Ingress needs a host: set publicUrl to a URL without a path, such as https://mcp.example.com" }}
{{- end }}
{{- if and $v.podMonitor.enabled $v.networkPolicy.enabled (not $v.networkPolicy.metricsFrom) }}
  {{- fail "the NetworkPolicy would block every scrape: name Prometheus in networkPolicy.metricsFrom" }}
{{- end }}
{{- end }}
