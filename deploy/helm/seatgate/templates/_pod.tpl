{{/* What the Deployment's pod and the pod that checks an upgrade have in common. */}}

{{- define "seatgate.podSecurityContext" -}}
{{- $restricted := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- /* By default every start would open each file on the volume to the group. */}}
{{- $_ := set $restricted "fsGroupChangePolicy" "OnRootMismatch" }}
{{- merge (dict) .Values.pod.securityContext $restricted | toYaml }}
{{- end }}

{{- define "seatgate.volumes" -}}
{{- $name := include "seatgate.name" . }}
{{- $pod := .Values.pod -}}
- name: config
  configMap:
    name: {{ $name | quote }}
- name: data
  {{- if .Values.persistence.enabled }}
  persistentVolumeClaim:
    claimName: {{ .Values.persistence.existingClaim | default $name | quote }}
  {{- else }}
  emptyDir: {}
  {{- end }}
- name: tmp
  emptyDir: {}
- name: gateway-tmp
  emptyDir: {}
{{- if include "seatgate.hasState" . }}
- name: gateway-state-mask
  emptyDir: {}
{{- end }}
{{- $backendSecrets := .Values.backend.enabled | ternary .Values.backend.secrets list }}
{{- range concat (include "seatgate.gatewaySecrets" . | fromJsonArray) $backendSecrets | uniq }}
- name: {{ include "seatgate.secretVolume" . }}
  secret:
    secretName: {{ quote . }}
    defaultMode: 288 # 0440
{{- end }}
{{- if .Values.gateway.clusterCredentials }}
- name: cluster
  projected:
    defaultMode: 288 # 0440
    sources:
      - serviceAccountToken: {path: token}
      - configMap: {name: kube-root-ca.crt}
{{- end }}
{{- with $pod.volumes }}
{{- toYaml . | nindent 0 }}
{{- end }}
{{- end }}
