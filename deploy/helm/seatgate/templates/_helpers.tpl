{{- define "seatgate.name" -}}
{{ .Values.fullnameOverride | default .Release.Name }}
{{- end }}

{{- define "seatgate.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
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
{{ if and .Values.persistence.enabled (le (int .Values.replicas) 1) }}true{{ end }}
{{- end }}
