{{- include "seatgate.validate" . }}
{{- $pod := .Values.pod -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "seatgate.metadata" . | nindent 2 }}
  {{- with .Values.deploymentAnnotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- /* A number here would undo the autoscaler's at every upgrade. */}}
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  strategy:
    {{- if or (include "seatgate.hasState" .) (include "seatgate.stateFolder" .) (include "seatgate.hasCommand" .) }}
    # Two pods must not open the same data, and affinity does not hold while pods are replaced.
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
    {{- end }}
  selector:
    matchLabels:
      {{- include "seatgate.selector" . | nindent 6 }}
  template:
    # No checksum of the configuration: the gateway reloads it, and a restart would end every session.
    metadata:
      labels:
        {{- /* The chart's labels win, or the pod could slip out of its NetworkPolicy. */}}
        {{- merge (include "seatgate.labels" . | fromYaml) $pod.labels | toYaml | nindent 8 }}
      annotations:
        {{- merge (dict) $pod.annotations (dict "kubectl.kubernetes.io/default-container" "gateway") | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "seatgate.serviceAccount" . | quote }}
      automountServiceAccountToken: {{ .Values.serviceAccount.automountToken }}
      # A Service named "seatgate" or "neo" would otherwise set variables that look like settings.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.backend.drainSeconds 20 }}
      securityContext:
        {{- include "seatgate.podSecurityContext" . | nindent 8 }}
      {{- range $key, $value := omit $pod "labels" "annotations" "securityContext" "volumes" "containers" "initContainers" }}
      {{- with $value }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- $isSidecar := include "seatgate.isSidecar" . }}
      {{- if or $isSidecar $pod.initContainers }}
      initContainers:
        {{- range $pod.initContainers }}
        - {{ include "seatgate.extraContainer" (list . dict) | indent 10 | trim }}
        {{- end }}
        {{- if $isSidecar }}
        - {{ include "seatgate.gateway" . | indent 10 | trim }}
        {{- end }}
      {{- end }}
      containers:
        {{- if not $isSidecar }}
        - {{ include "seatgate.gateway" . | indent 10 | trim }}
        {{- else if .Values.backend.enabled }}
        - {{ include "seatgate.hideState" (list . (include "seatgate.backend" .)) | indent 10 | trim }}
        {{- end }}
        {{- $drain := dict "lifecycle" (dict "preStop" (dict "sleep" (dict "seconds" (int .Values.backend.drainSeconds)))) }}
        {{- range $pod.containers }}
        - {{ include "seatgate.hideState" (list $ (include "seatgate.extraContainer" (list . $drain))) | indent 10 | trim }}
        {{- end }}
      volumes:
        {{- include "seatgate.volumes" . | nindent 8 }}
