{{/* The chart's name or alias, after those of any charts between it and the release's own. */}}
{{- define "seatgate.alias" -}}
{{ .Template.BasePath | trimSuffix "/templates" | splitList "/charts/" | rest | join "-" | default .Chart.Name }}
{{- end }}

{{/* Takes a name. Two that are too long stay different. */}}
{{- define "seatgate.shorten" -}}
{{ gt (len .) 63 | ternary (printf "%s-%s" (trunc 54 . | trimAll "-.") (sha256sum . | trunc 8)) . }}
{{- end }}

{{- define "seatgate.name" -}}
{{- $alias := include "seatgate.alias" . }}
{{- $suffix := regexReplaceAll "([a-z0-9])([A-Z])" $alias "${1}-${2}" | lower | replace "_" "-" }}
{{- $name := eq $alias "seatgate" | ternary .Release.Name (printf "%s-%s" .Release.Name $suffix) }}
{{- .Values.fullnameOverride | default (include "seatgate.shorten" $name) }}
{{- end }}

{{- define "seatgate.serviceAccount" -}}
{{ .Values.serviceAccount.name | default (include "seatgate.name" .) }}
{{- end }}

{{- define "seatgate.selector" -}}
app.kubernetes.io/name: {{ include "seatgate.shorten" (include "seatgate.alias" .) | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "seatgate.labels" -}}
{{ include "seatgate.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "seatgate.metadata" -}}
name: {{ include "seatgate.name" . | quote }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "seatgate.labels" . | nindent 2 }}
{{- end }}

{{- define "seatgate.publicUrl" -}}
{{- $scheme := empty .Values.config.tls | ternary "http" "https" }}
{{- $service := printf "%s://%s.%s.svc:%d" $scheme (include "seatgate.name" .) .Release.Namespace (int .Values.service.port) }}
{{- .Values.publicUrl | default $service | trimSuffix "/" }}
{{- end }}

{{- define "seatgate.publicHost" -}}
{{ regexReplaceAll ":[0-9]+$" (urlParse .Values.publicUrl).host "" | lower }}
{{- end }}

{{/* publicUrl's path, without a final slash. */}}
{{- define "seatgate.prefix" -}}
{{ (urlParse (include "seatgate.publicUrl" .)).path }}
{{- end }}

{{/* The prefix, if requests arrive with it: an Ingress has no portable way to take it off. */}}
{{- define "seatgate.keptPrefix" -}}
{{ if and .Values.ingress.enabled (not .Values.ingress.stripsPrefix) }}{{ include "seatgate.prefix" . }}{{ end }}
{{- end }}

{{/* Every route's path below publicUrl, as a JSON list. */}}
{{- define "seatgate.paths" -}}
{{- $paths := list }}
{{- range concat (.Values.backend.enabled | ternary (list .Values.route) list) (.Values.routes | default list) }}
  {{- $paths = append $paths (trimSuffix "/" .path) }}
{{- end }}
{{- toJson $paths }}
{{- end }}

{{/* Takes a route. The port of its upstream, if that is in this pod. */}}
{{- define "seatgate.localPort" -}}
{{- $host := (urlParse (.upstream | default "")).host | lower }}
{{- if and (not .upstream_socket) (regexMatch "^(localhost|127\\.[.0-9]+|\\[::1\\])(:[0-9]+)?$" $host) }}
  {{- regexFind ":[0-9]+$" $host | trimPrefix ":" | default (hasPrefix "https" .upstream | ternary "443" "80") }}
{{- end }}
{{- end }}

{{/* Not empty if there can be more than one pod. */}}
{{- define "seatgate.replicated" -}}
{{ if or .Values.autoscaling.enabled (gt (int .Values.replicas) 1) }}true{{ end }}
{{- end }}

{{/* Not empty if the pod has another container, whose native sidecar the gateway then is. */}}
{{- define "seatgate.isSidecar" -}}
{{ if or .Values.backend.enabled .Values.pod.containers }}true{{ end }}
{{- end }}

{{/* Takes the values' root and a path. Not empty if the gateway can write a file there that outlasts it. */}}
{{- define "seatgate.onVolume" -}}
{{- $root := first . }}
{{- $path := clean (last .) }}
{{- if and (include "seatgate.hasState" $root) (hasPrefix "/var/lib/seatgate/" $path) }}true{{ end }}
{{- range $root.Values.gateway.volumeMounts }}
  {{- if hasPrefix (print (clean .mountPath) "/") (print $path "/") }}true{{ end }}
{{- end }}
{{- end }}

{{/* Takes whether the root file system is read-only. */}}
{{- define "seatgate.securityContext" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: {{ . }}
capabilities:
  drop: [ALL]
{{- end }}

{{/* Takes a map of variables. A number goes through JSON, which never writes 1e+06. */}}
{{- define "seatgate.env" -}}
{{- range $name, $value := . }}
- name: {{ $name | quote }}
  {{- if kindIs "map" $value }}
  {{- toYaml $value | nindent 2 }}
  {{- else }}
  value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The gateway's Secrets, as a JSON list. */}}
{{- define "seatgate.gatewaySecrets" -}}
{{ append .Values.gateway.secrets .Values.sharedSecret.name | compact | uniq | toJson }}
{{- end }}

{{/* A Secret's name may hold dots and be long, and a volume's may not. */}}
{{- define "seatgate.secretVolume" -}}
secret-{{ sha256sum . | trunc 10 }}
{{- end }}

{{/* Takes names of Secrets. No subPath, because such a mount never sees an update. */}}
{{- define "seatgate.secretMounts" -}}
{{- range . }}
- name: {{ include "seatgate.secretVolume" . }}
  mountPath: /run/secrets/{{ . }}
  readOnly: true
{{- end }}
{{- end }}

{{/* Not empty if the gateway has a volume that lasts and that no other pod writes. */}}
{{- define "seatgate.hasState" -}}
{{ if and .Values.persistence.enabled (not (include "seatgate.replicated" .)) }}true{{ end }}
{{- end }}

{{/* Takes a path for the gateway to write. A relative one is put on the volume, since /etc/seatgate is read-only. */}}
{{- define "seatgate.writable" -}}
{{ isAbs . | ternary . (clean (print "/var/lib/seatgate/" .)) }}
{{- end }}

{{/* The folder that config.state names, if it names one. */}}
{{- define "seatgate.stateFolder" -}}
{{- with .Values.config.state }}
  {{- if ne (lower .) "redis" }}{{ include "seatgate.writable" . }}{{ end }}
{{- end }}
{{- end }}

{{/* Not empty if a route starts a stdio server. */}}
{{- define "seatgate.hasCommand" -}}
{{ range .Values.routes }}{{ if .command }}true{{ end }}{{ end }}
{{- end }}
