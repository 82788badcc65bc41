{{/* Mistakes that need a better message than the schema could give. */}}
{{- define "seatgate.validate" -}}
{{- $v := .Values }}
{{- $memoryCore := and $v.backend.enabled (eq $v.backend.kind "memory-core") }}
{{- $replicated := include "seatgate.replicated" . }}

{{- if not $v.gateway.image }}
  {{- fail "gateway.image is empty: build deploy/Containerfile, push it and give its name" }}
{{- end }}
{{- if and $v.backend.enabled (not $v.backend.image) }}
  {{- fail "backend.image is empty: give your MCP server's image, or build deploy/memory-core/Containerfile; for servers elsewhere, set backend.enabled to false" }}
{{- end }}
{{- if not (pick $v.config "seats" "oidc" "gitlab" "github" | values | compact) }}
  {{- fail "config has no credential source, so nobody could enter: add config.seats, oidc, gitlab or github" }}
{{- end }}

{{- $owners := dict "listen" "gateway.port" "admin_listen" "gateway.adminPort" "public_url" "publicUrl" "secret_file" "sharedSecret" "secret_env" "sharedSecret" "route" "route or routes" }}
{{- range $key, $value := $owners }}
  {{- if hasKey $v.config $key }}
    {{- fail (printf "config.%s is the chart's to write: set %s instead" $key $value) }}
  {{- end }}
{{- end }}
{{- if hasKey $v.route "upstream" }}
  {{- fail "route.upstream is the chart's to write: set backend.port and backend.path instead, or list another server in routes" }}
{{- end }}
{{- if ne 3 (list (int $v.gateway.port) (int $v.gateway.adminPort) ($v.backend.enabled | ternary (int $v.backend.port) 0) | uniq | len) }}
  {{- fail "gateway.port, gateway.adminPort and backend.port share one pod: make them all different" }}
{{- end }}

{{- if $memoryCore }}
  {{- range list "NEO_AUTH_ISSUER_URL" "NEO_AUTH_HOST" "NEO_AUTH_MODE" }}
    {{- if hasKey $v.backend.env . }}
      {{- fail (printf "backend.env.%s makes Memory Core refuse the gateway's requests: remove it, and name the provider under config" .) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- if $replicated }}
  {{- if $memoryCore }}
    {{- fail "each Memory Core has its own graph, so replicas would split users' data: set replicas to 1, with autoscaling off" }}
  {{- end }}
  {{- if not $v.sharedSecret.name }}
    {{- fail "replicas would refuse each other's sessions: set sharedSecret.name to a Secret with 32 random bytes" }}
  {{- end }}
  {{- if and $v.persistence.enabled (not $v.persistence.existingClaim) }}
    {{- fail "replicas cannot share the chart's volume: set persistence.enabled to false, or persistence.existingClaim to a ReadWriteMany claim" }}
  {{- end }}
{{- end }}

{{- include "seatgate.validateState" . }}
{{- /* Whether a store that has no key of its own gets a place that lasts. */}}
{{- $hasPlace := or $v.config.state $v.config.redis (include "seatgate.hasState" .) }}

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
  {{- if and $v.config.state (not .store) }}
  {{- else if eq $store "redis" }}
    {{- if not $v.config.redis }}
      {{- fail "grants need a place that lasts and that every replica shares: add config.redis, or keep them on the volume of one replica with persistence.enabled" }}
    {{- end }}
  {{- else if $replicated }}
    {{- fail "replicas cannot share a file of grants: add config.redis, and drop config.sign_in.store" }}
  {{- else }}
    {{- if not (include "seatgate.onVolume" (list $ $store)) }}
      {{- fail "config.sign_in.store is on no volume: drop it, or name a file below one of gateway.volumeMounts" }}
    {{- end }}
  {{- end }}
{{- end }}

{{- $pins := $v.config.user_pins }}
{{- if and (hasKey $v.config "user_pins") (not (kindIs "string" $pins)) }}
  {{- fail "config.user_pins must be text: YAML reads a bare off as false, so put it in quotes" }}
{{- end }}
{{- if and $pins $replicated (not (has $pins (list "redis" "off"))) }}
  {{- fail "replicas cannot share a file of user pins: add config.redis, and drop config.user_pins" }}
{{- end }}
{{- $hasProvider := pick $v.config "oidc" "gitlab" "github" | keys }}
{{- if and $hasProvider (not (or $pins $hasPlace)) }}
  {{- fail "user pins need a place that lasts and that every replica shares: add config.redis, or run one replica with persistence.enabled" }}
{{- end }}

{{- $blocks := $v.config.user_blocks }}
{{- if and (hasKey $v.config "user_blocks") (not (kindIs "string" $blocks)) }}
  {{- fail "config.user_blocks must be text: YAML reads a bare off as false, so put it in quotes" }}
{{- else if not $blocks }}
  {{- /* Seats can be revoked without blocks. */}}
  {{- if and (or $hasProvider $v.autoscaling.enabled) (not $hasPlace) }}
    {{- fail "user blocks need a place that lasts and that every replica shares: add config.redis, or do without `seatgate user block` by setting config.user_blocks to \"off\"" }}
  {{- end }}
{{- else if eq $blocks "redis" }}
  {{- if not $v.config.redis }}
    {{- fail "config.user_blocks names Redis, and there is none: add config.redis" }}
  {{- end }}
{{- else if ne $blocks "off" }}
  {{- if $replicated }}
    {{- fail "replicas cannot share a file of user blocks: add config.redis, and drop config.user_blocks" }}
  {{- else if not (include "seatgate.onVolume" (list . $blocks)) }}
    {{- fail "config.user_blocks is on no volume: drop it, or name a file below one of gateway.volumeMounts" }}
  {{- end }}
{{- end }}
{{- if kindIs "map" $v.config.audit }}
  {{- $path := $v.config.audit.path | default "-" }}
  {{- if not (or (eq $path "-") (hasPrefix "/dev/" $path) (include "seatgate.onVolume" (list . $path))) }}
    {{- fail "config.audit.path is on no volume: drop it, or name a file below one of gateway.volumeMounts" }}
  {{- end }}
{{- end }}

{{- if $v.sharedSecret.previousKey }}
  {{- if not $v.sharedSecret.name }}
    {{- fail "sharedSecret.previousKey is a key of no Secret: set sharedSecret.name" }}
  {{- else if eq $v.sharedSecret.previousKey $v.sharedSecret.key }}
    {{- fail "sharedSecret.previousKey is the key in use: name the Secret's other key, or leave it empty" }}
  {{- else if or $v.config.previous_secret_file $v.config.previous_secret_env }}
    {{- fail "there can be one previous secret: drop sharedSecret.previousKey, or the one under config" }}
  {{- end }}
{{- end }}

{{- include "seatgate.validateRoutes" . }}
{{- include "seatgate.validatePod" . }}
{{- include "seatgate.validateEntry" . }}
{{- if and $v.podMonitor.enabled $v.networkPolicy.enabled (not $v.networkPolicy.metricsFrom) }}
  {{- fail "the NetworkPolicy would block every scrape: name Prometheus in networkPolicy.metricsFrom" }}
{{- end }}
{{- end }}

{{/* config.state, and the features whose records have no place but that one. */}}
{{- define "seatgate.validateState" -}}
{{- $v := .Values }}
{{- $folder := include "seatgate.stateFolder" . }}
{{- if $folder }}
  {{- if include "seatgate.replicated" . }}
    {{- fail "replicas cannot share a folder of state: add config.redis, and set config.state to redis" }}
  {{- else if not (include "seatgate.onVolume" (list . (print $folder "/any"))) }}
    {{- fail "config.state is on no volume: set persistence.enabled and name /var/lib/seatgate, or name a folder below one of gateway.volumeMounts" }}
  {{- end }}
{{- else if and $v.config.state (not $v.config.redis) }}
  {{- fail "config.state names Redis, and there is none: add config.redis" }}
{{- end }}

{{- $features := hasKey $v.config "agents" | ternary (list "agents' tokens") list }}
{{- range append ($v.routes | default list) $v.route }}
  {{- if has (dig "upstream_token" "kind" "" .) (list "key" "oauth") }}
    {{- $features = append $features "third-party connections" }}
  {{- end }}
  {{- range .rule }}
    {{- if eq (.effect | default "") "approve" }}
      {{- $features = append $features "approvals" }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if and $features (not (or $folder (include "seatgate.hasState" .))) }}
  {{- if not $v.config.redis }}
    {{- fail (printf "%s need a place that lasts and that every replica shares: add config.redis, or run one replica with persistence.enabled" (first $features)) }}
  {{- else if not $v.sharedSecret.name }}
    {{- fail (printf "%s need a secret that outlasts the pod: set sharedSecret.name to a Secret with 32 random bytes" (first $features)) }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "seatgate.validateRoutes" -}}
{{- $v := .Values }}
{{- if not $v.backend.enabled }}
  {{- if not $v.routes }}
    {{- fail "there is no route: list your servers in routes, or set backend.enabled to true" }}
  {{- else if omit $v.route "path" }}
    {{- fail "route is the backend's, which is off, so its rules would guard nothing: move its keys to an entry of routes" }}
  {{- end }}
{{- end }}
{{- $seen := list }}
{{- range include "seatgate.paths" . | fromJsonArray }}
  {{- if has . $seen }}
    {{- fail (printf "two routes have the path %s: change one; the backend's is route.path" (. | default "/")) }}
  {{- end }}
  {{- $seen = append $seen . }}
{{- end }}
{{- range append ($v.routes | default list) $v.route }}
  {{- if and .tools_lock (not (isAbs .tools_lock)) (not (hasKey ($v.files | default dict) (clean .tools_lock))) }}
    {{- fail (printf "the lock of the route %s is not in the pod: add it with --set-file 'files.%s=FILE'" .path (replace "." "\\." .tools_lock)) }}
  {{- end }}
{{- end }}
{{- range $v.routes }}
  {{- if and .command (include "seatgate.replicated" $) (not $v.callerAffinity) }}
    {{- fail (printf "two replicas would start the server of %s for one caller, and both would write one home: run one replica, or send each caller to one pod and set callerAffinity" .path) }}
  {{- end }}
  {{- if eq (empty .upstream) (empty .command) }}
    {{- fail (printf "the route %s needs either upstream or command" .path) }}
  {{- end }}
  {{- $home := dig "process" "home" "" . | default (print (include "seatgate.stateFolder" $ | default ".") "/homes") }}
  {{- $hasPlaceForHomes := or (hasPrefix "/tmp/" $home) (include "seatgate.onVolume" (list $ (include "seatgate.writable" $home))) }}
  {{- if and .command (not $hasPlaceForHomes) }}
    {{- fail (printf "callers' homes at the route %s are on no volume: run one replica with persistence.enabled, or set its process.home to a folder below one of gateway.volumeMounts" .path) }}
  {{- end }}
  {{- $port := include "seatgate.localPort" . | int }}
  {{- if has $port (list (int $v.gateway.port) (int $v.gateway.adminPort)) }}
    {{- fail (printf "the route %s leads back to the gateway: give its server another port, or change gateway.port or gateway.adminPort" .path) }}
  {{- end }}
  {{- $isBackend := and $v.backend.enabled (or (eq $v.backend.kind "generic") (eq $port (int $v.backend.port))) }}
  {{- if and $port (not (or $isBackend $v.pod.containers $v.pod.initContainers)) }}
    {{- fail (printf "nothing in the pod serves the route %s: add its server to pod.containers, or name its Service in upstream" .path) }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "seatgate.validatePod" -}}
{{- $v := .Values }}
{{- $ownsScaling := and $v.autoscaling.enabled (not $v.autoscaling.external) }}
{{- if and $ownsScaling (gt (int $v.autoscaling.minReplicas) (int $v.autoscaling.maxReplicas)) }}
  {{- fail "autoscaling.minReplicas is above maxReplicas: raise autoscaling.maxReplicas" }}
{{- end }}
{{- $names := $v.backend.enabled | ternary (list "gateway" "backend") (list "gateway") }}
{{- $running := $v.pod.containers | default list }}
{{- range concat $running ($v.pod.initContainers | default list) }}
  {{- if has .name $names }}
    {{- fail (printf "two containers are named %s: rename the one under pod" .name) }}
  {{- end }}
  {{- $names = append $names .name }}
  {{- range .ports }}
    {{- if has (int .containerPort) (list (int $v.gateway.port) (int $v.gateway.adminPort) ($v.backend.enabled | ternary (int $v.backend.port) 0)) }}
      {{- fail (printf "the port %d is taken in this pod: give the container under pod another" (int .containerPort)) }}
    {{- end }}
  {{- end }}
  {{- if and $ownsScaling (not $v.autoscaling.metrics) (or (has . $running) .restartPolicy) }}
    {{- if not (or (dig "resources" "requests" "cpu" "" .) (dig "resources" "limits" "cpu" "" .)) }}
      {{- fail (printf "the autoscaler cannot measure a pod with a container that requests no CPU: set resources.requests.cpu on %s" .name) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- /* One of these starts before the gateway's folder exists, so a mask would create that folder for root. */}}
{{- range $container := $v.pod.initContainers }}
  {{- range $container.volumeMounts }}
    {{- if and $container.restartPolicy (include "seatgate.hasState" $) (include "seatgate.mountsDataRoot" .) }}
      {{- fail (printf "%s would see the gateway's blocks, pins and grants: move it to pod.containers, or give its mount of data a subPath" $container.name) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- range $v.pod.volumes }}
  {{- if has .name (list "config" "data" "tmp" "gateway-tmp" "gateway-state-mask" ($v.gateway.clusterCredentials | ternary "cluster" "")) }}
    {{- fail (printf "the chart has a volume named %s: rename the one in pod.volumes" .name) }}
  {{- end }}
{{- end }}
{{- if not $v.serviceAccount.create }}
  {{- if not $v.serviceAccount.name }}
    {{- fail "serviceAccount.create is false: set serviceAccount.name to an existing account" }}
  {{- else if $v.serviceAccount.annotations }}
    {{- fail "the chart cannot annotate an account that it does not make: drop serviceAccount.annotations" }}
  {{- end }}
{{- end }}
{{- if and $v.networkPolicy.upstreams (not $v.networkPolicy.enabled) }}
  {{- fail "networkPolicy.upstreams would protect nothing: set networkPolicy.enabled to true" }}
{{- end }}
{{- end }}

{{/* The ways in from outside the cluster. */}}
{{- define "seatgate.validateEntry" -}}
{{- $v := .Values }}
{{- $prefix := include "seatgate.prefix" . }}
{{- range $kind, $entry := dict "Ingress" $v.ingress "HTTPRoute" $v.httpRoute }}
  {{- if $entry.enabled }}
    {{- if not (regexMatch "^[-.a-z0-9]*[a-z][-.a-z0-9]*$" (include "seatgate.publicHost" $)) }}
      {{- fail (printf "the %s needs a host name: set publicUrl to a URL such as https://mcp.example.com" $kind) }}
    {{- end }}
    {{- if or (contains "%" $v.publicUrl) (not (regexMatch "^(/[-_~a-zA-Z0-9][-._~a-zA-Z0-9]*)*$" $prefix)) }}
      {{- fail (printf "the %s cannot match publicUrl's path: use letters, digits and -._~ between single slashes" $kind) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if and $v.config.sign_in (include "seatgate.keptPrefix" .) }}
  {{- fail "sign-in under a path needs that path taken off each request, which an Ingress does not do: use httpRoute, or add your controller's annotations for it and set ingress.stripsPrefix" }}
{{- end }}
{{- if $v.httpRoute.enabled }}
  {{- if not $v.httpRoute.parentRefs }}
    {{- fail "the HTTPRoute is attached to nothing: name your Gateway in httpRoute.parentRefs" }}
  {{- end }}
  {{- $milliseconds := 0 }}
  {{- range regexFindAll "[0-9]+[a-z]+" ($v.httpRoute.timeout | default "") -1 }}
    {{- $unit := get (dict "h" 3600000 "m" 60000 "s" 1000 "ms" 1) (regexFind "[a-z]+" .) }}
    {{- $milliseconds = add $milliseconds (mul (regexFind "[0-9]+" . | atoi) $unit) }}
  {{- end }}
  {{- if and $milliseconds (lt (int $milliseconds) 600000) }}
    {{- fail "httpRoute.timeout would cut streams and long calls: set it to 0s, or to 10m or more" }}
  {{- end }}
  {{- range $v.httpRoute.filters }}
    {{- if eq (.type | default "") "URLRewrite" }}
      {{- fail "the chart rewrites the URL itself: drop that filter from httpRoute.filters, and put the path in publicUrl" }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
