{{/* seatgate.toml: the user's settings, and those that follow from the pod. */}}
{{- define "seatgate.config" -}}
{{- $v := .Values }}
{{- $name := include "seatgate.name" . }}

{{- $route := deepCopy $v.route }}
{{- $_ := set $route "upstream" (printf "http://127.0.0.1:%d%s" (int $v.backend.port) $v.backend.path) }}
{{- if eq $v.backend.kind "memory-core" }}
  {{- $_ := set $route "profile" "memory-core" }}
  {{- if not $v.backend.privateMemories }}
    {{- $_ := set $route "tenants" ($route.tenants | default "shared") }}
  {{- end }}
{{- end }}

{{- $config := deepCopy $v.config }}
{{- $_ := set $config "route" (list $route) }}
{{- $_ := set $config "listen" (printf "%s:%d" $v.gateway.bindAddress (int $v.gateway.port)) }}
{{- $_ := set $config "admin_listen" (printf "%s:%d" $v.gateway.bindAddress (int $v.gateway.adminPort)) }}
{{- $_ := set $config "public_url" (include "seatgate.publicUrl" .) }}
{{- $service := printf "%s.%s" $name .Release.Namespace }}
{{- $hosts := list $name $service (print $service ".svc") (print $service ".svc.cluster.local") }}
{{- $_ := set $config "allowed_hosts" (concat $hosts ($config.allowed_hosts | default list)) }}
{{- with $v.sharedSecret.name }}
  {{- $_ := set $config "secret_file" (printf "/run/secrets/%s/%s" . $v.sharedSecret.key) }}
{{- end }}
{{- if not (hasKey $config "user_pins") }}
  {{- if include "seatgate.hasState" . }}
    {{- $_ := set $config "user_pins" "/var/lib/seatgate/pins.sqlite" }}
  {{- else if $config.redis }}
    {{- $_ := set $config "user_pins" "redis" }}
  {{- end }}
{{- end }}
{{- if and $config.sign_in (not (hasKey $config.sign_in "store")) }}
  {{- $store := include "seatgate.hasState" . | empty | ternary "redis" "/var/lib/seatgate/grants.sqlite" }}
  {{- $_ := set $config.sign_in "store" $store }}
{{- end }}
{{- /* A sidecar gets SIGTERM only after the backend has gone, when little is left to wait for. */}}
{{- $_ := set $config "limits" (merge ($config.limits | default dict) (dict "shutdown_timeout" "5s")) }}

{{- include "seatgate.restoreIntegers" $config }}
{{- toToml $config }}
{{- end }}

{{/* Helm reads every number as a float, and TOML's 100.0 is no integer. Changes its argument. */}}
{{- define "seatgate.restoreIntegers" -}}
{{- $parent := . }}
{{- range $key, $value := . }}
  {{- if or (kindIs "map" $value) (kindIs "slice" $value) }}
    {{- include "seatgate.restoreIntegers" $value }}
  {{- else if and (kindIs "map" $parent) (kindIs "float64" $value) (eq $value (floor $value)) }}
    {{- $_ := set $parent $key (int64 $value) }}
  {{- end }}
{{- end }}
{{- end }}
