{{- include "seatgate.validate" . }}
{{- $name := include "seatgate.name" . }}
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
    {{- if include "seatgate.hasState" . }}
    # Two pods must not open the same data.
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
        {{- $restricted := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") }}
        {{- merge (dict) $pod.securityContext $restricted | toYaml | nindent 8 }}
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
        {{- toYaml . | nindent 8 }}
        {{- end }}
