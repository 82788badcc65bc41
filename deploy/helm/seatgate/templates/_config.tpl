{{/* The files of /etc/seatgate. */}}
{{- define "seatgate.configFiles" -}}
{{- range $name, $text := .Values.files -}}
{{ quote $name }}: {{ toJson $text }}
{{ end -}}
seatgate.toml: |
  {{- include "seatgate.config" . | trim | nindent 2 }}
{{- end }}

{{/* seatgate.toml: the user's settings, and those that follow from the pod. */}}
{{- define "seatgate.config" -}}
{{- $v := .Values }}
{{- $name := include "seatgate.name" . }}

{{- $routes := deepCopy ($v.routes | default list) }}
{{- if $v.backend.enabled }}
  {{- $route := deepCopy $v.route }}
  {{- $_ := set $route "upstream" (printf "http://127.0.0.1:%d%s" (int $v.backend.port) $v.backend.path) }}
  {{- $routes = prepend $routes $route }}
{{- end }}
{{- $prefix := include "seatgate.keptPrefix" . }}
{{- range $route := $routes }}
  {{- $_ := set $route "path" (print $prefix $route.path) }}
  {{- with dig "process" "home" "" $route }}
    {{- $_ := set $route.process "home" (include "seatgate.writable" .) }}
  {{- end }}
  {{- /* Any route to Memory Core that lacked its profile would be a way around it. */}}
  {{- if and $v.backend.enabled (eq $v.backend.kind "memory-core") (eq (include "seatgate.localPort" $route) (toString (int $v.backend.port))) }}
    {{- $_ := set $route "profile" "memory-core" }}
    {{- if not $v.backend.privateMemories }}
      {{- $_ := set $route "tenants" ($route.tenants | default "shared") }}
    {{- end }}
  {{- end }}
{{- end }}

{{- $config := deepCopy $v.config }}
{{- $_ := set $config "route" $routes }}
{{- $_ := set $config "listen" (printf "%s:%d" $v.gateway.bindAddress (int $v.gateway.port)) }}
{{- $_ := set $config "admin_listen" (printf "%s:%d" $v.gateway.bindAddress (int $v.gateway.adminPort)) }}
{{- $_ := set $config "public_url" (include "seatgate.publicUrl" . | trimSuffix $prefix) }}
{{- $service := printf "%s.%s" $name .Release.Namespace }}
{{- $hosts := list $name $service (print $service ".svc") (print $service ".svc.cluster.local") }}
{{- $_ := set $config "allowed_hosts" (concat $hosts ($config.allowed_hosts | default list)) }}
{{- with $v.sharedSecret.name }}
  {{- $_ := set $config "secret_file" (printf "/run/secrets/%s/%s" . $v.sharedSecret.key) }}
  {{- if $v.sharedSecret.previousKey }}
    {{- $_ := set $config "previous_secret_file" (printf "/run/secrets/%s/%s" . $v.sharedSecret.previousKey) }}
  {{- end }}
{{- end }}
{{- with include "seatgate.stateFolder" . }}
  {{- $_ := set $config "state" . }}
{{- end }}
{{- if not (or $config.state (hasKey $config "user_pins")) }}
  {{- if include "seatgate.hasState" . }}
    {{- $_ := set $config "user_pins" "/var/lib/seatgate/pins.sqlite" }}
  {{- else if $config.redis }}
    {{- $_ := set $config "user_pins" "redis" }}
  {{- end }}
{{- end }}
{{- /* The gateway's own default is Redis, or else the volume, and it notices a move between them. */}}
{{- if not (or $config.state $config.user_blocks $config.redis (include "seatgate.hasState" .)) }}
  {{- $_ := set $config "user_blocks" "off" }}
{{- end }}
{{- with $config.seats }}
  {{- /* `seat revoke`, `user block` and `restore` lock this folder. */}}
  {{- $folder := include "seatgate.hasState" $ | empty | ternary "/tmp/tokens" "/var/lib/seatgate/tokens" }}
  {{- $_ := set . "tokens_dir" (.tokens_dir | default $folder) }}
{{- end }}
{{- if eq (toJson $config.audit) "false" }}
  {{- $_ := unset $config "audit" }}
{{- else }}
  {{- /* The kubelet rotates a container's output away, and `restore` needs the whole trail. */}}
  {{- $path := include "seatgate.hasState" . | empty | ternary "-" "/var/lib/seatgate/audit.jsonl" }}
  {{- $_ := set $config "audit" (merge (kindIs "map" $config.audit | ternary $config.audit dict) (dict "path" $path)) }}
{{- end }}
{{- if and $config.sign_in (not $config.state) (not (hasKey $config.sign_in "store")) }}
  {{- $store := include "seatgate.hasState" . | empty | ternary "redis" "/var/lib/seatgate/grants.sqlite" }}
  {{- $_ := set $config.sign_in "store" $store }}
{{- end }}
{{- /* A sidecar gets SIGTERM only after the backend has gone, when little is left to wait for. */}}
{{- $shutdown := dict "shutdown_timeout" "5s" }}
{{- if not (include "seatgate.isSidecar" .) }}
  {{- /* Alone, it has to serve until the pod has left the Service, and then wait for calls in flight. */}}
  {{- $shutdown = dict "shutdown_delay" "5s" "shutdown_timeout" (printf "%ds" (int $v.backend.drainSeconds)) }}
{{- end }}
{{- $_ := set $config "limits" (merge ($config.limits | default dict) $shutdown) }}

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
