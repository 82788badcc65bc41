{{/* What Memory Core needs in order to sit behind the gateway, and to write only to its volume. */}}
{{- define "seatgate.memoryCoreEnv" -}}
{{- $data := .Values.persistence.mountPath -}}
NEO_TRANSPORT: sse
MCP_HTTP_PORT: {{ int .Values.backend.port | quote }}
NEO_MCP_LISTEN_HOST: 127.0.0.1
NEO_AUTH_TRUST_PROXY_IDENTITY: "true"
NEO_AUTH_AUTO_PROVISION_IDENTITY_SOURCES: proxy-header
NEO_MEMORY_SHARING_DEFAULT_POLICY: {{ .Values.backend.privateMemories | ternary "private" "team" }}
NEO_MAILBOX_DEFAULT_REPLY_POLICY: blocked
NEO_NL_AUTO_CONNECT: "false"
NEO_MEMORY_WAL_IN_PROCESS_DRAIN: "true"
NEO_MESSAGE_WAL_IN_PROCESS_DRAIN: "true"
NEO_MEMORY_DB_PATH: {{ $data }}/graph.sqlite
NEO_MEMORY_WAL_DIR: {{ $data }}/wal
NEO_AI_DAEMON_DIR: {{ $data }}/wake
HOME: {{ $data }}
{{- end }}

{{/* The kubelet's own TCP probe cannot reach a server on loopback, so Memory Core's runs inside. */}}
{{- define "seatgate.backendProbes" -}}
{{- $port := int .Values.backend.port }}
{{- $check := dict "tcpSocket" (dict "port" $port) }}
{{- if eq .Values.backend.kind "memory-core" }}
  {{- $script := "net.connect(process.env.MCP_HTTP_PORT, '127.0.0.1', process.exit)" }}
  {{- $check = dict "exec" (dict "command" (list "node" "-e" $script)) "timeoutSeconds" 5 }}
{{- end }}
{{- $probes := dict
  "startupProbe" (merge (dict "periodSeconds" 2 "failureThreshold" 90) $check)
  "readinessProbe" (merge (dict "periodSeconds" 10) $check)
  "livenessProbe" (merge (dict "periodSeconds" 30) $check) }}
{{- range $name, $probe := .Values.backend.probes }}
  {{- $_ := set $probes $name $probe }}
{{- end }}
{{- toYaml $probes }}
{{- end }}

{{/* Takes a container of the user's, and defaults for its other keys. What it sets itself stays, even to false. */}}
{{- define "seatgate.extraContainer" -}}
{{- $own := first . }}
{{- $context := include "seatgate.securityContext" true | fromYaml }}
{{- range $key, $value := $own.securityContext }}
  {{- $_ := set $context $key $value }}
{{- end }}
{{- $container := deepCopy (last .) }}
{{- range $key, $value := $own }}
  {{- $_ := set $container $key $value }}
{{- end }}
{{- set $container "securityContext" $context | toYaml }}
{{- end }}

{{/* Takes a volume mount. Not empty if it shows the whole data volume, which holds the gateway's folder. */}}
{{- define "seatgate.mountsDataRoot" -}}
{{ if and (eq .name "data") (not .subPathExpr) (eq (clean (.subPath | default "")) ".") }}true{{ end }}
{{- end }}

{{/*
Takes the chart's context and a container as YAML. Wherever the container mounts the whole data volume, this mounts an
empty, read-only folder over the gateway's, so that the container can neither read nor replace blocks, pins and grants.
*/}}
{{- define "seatgate.hideState" -}}
{{- $container := last . | fromYaml }}
{{- if include "seatgate.hasState" (first .) }}
  {{- range $container.volumeMounts }}
    {{- if include "seatgate.mountsDataRoot" . }}
      {{- $mask := dict "name" "gateway-state-mask" "mountPath" (clean (print .mountPath "/seatgate")) "readOnly" true }}
      {{- $_ := set $container "volumeMounts" (append $container.volumeMounts $mask) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toYaml $container }}
{{- end }}

{{- define "seatgate.backend" -}}
{{- $backend := .Values.backend }}
{{- $env := dict }}
{{- if eq $backend.kind "memory-core" }}
  {{- $env = include "seatgate.memoryCoreEnv" . | fromYaml }}
{{- end }}
{{- range $name, $value := $backend.env }}
  {{- $_ := set $env $name $value }}
{{- end -}}
name: backend
image: {{ $backend.image | quote }}
imagePullPolicy: {{ $backend.imagePullPolicy }}
{{- range $key, $value := pick $backend "command" "args" }}
{{- with $value }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- with $env }}
env:
  {{- include "seatgate.env" . | trim | nindent 2 }}
{{- end }}
{{- with $backend.envFrom }}
envFrom:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{ include "seatgate.backendProbes" . }}
# Kubernetes stops a sidecar last, so it is the backend that has to wait for calls in flight.
lifecycle:
  preStop:
    sleep:
      seconds: {{ int $backend.drainSeconds }}
resources:
  {{- toYaml $backend.resources | nindent 2 }}
securityContext:
  {{- include "seatgate.securityContext" $backend.readOnlyRootFilesystem | nindent 2 }}
volumeMounts:
  - name: data
    mountPath: {{ .Values.persistence.mountPath | quote }}
  - name: tmp
    mountPath: /tmp
  {{- with $backend.secrets }}
  {{- include "seatgate.secretMounts" . | trim | nindent 2 }}
  {{- end }}
  {{- with $backend.volumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}
