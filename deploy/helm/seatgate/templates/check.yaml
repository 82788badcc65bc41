{{- if .Values.checkUpgrades }}
{{- $name := include "seatgate.shorten" (print (include "seatgate.name" .) "-check") }}
{{- $pod := .Values.pod }}
{{- /* Another name than the gateway's, so that the Service and the Deployment do not select this pod. */}}
{{- $labels := set (include "seatgate.labels" . | fromYaml) "app.kubernetes.io/name" (include "seatgate.shorten" (print (include "seatgate.alias" .) "-check")) }}
{{- $hook := dict "helm.sh/hook" "pre-upgrade" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- $metadata := dict "name" $name "namespace" .Release.Namespace "labels" $labels }}

{{- $container := omit (include "seatgate.gateway" . | fromYaml) "restartPolicy" "ports" "lifecycle" "startupProbe" "readinessProbe" "livenessProbe" }}
{{- $_ := set $container "args" (list "check" "--offline") }}
{{- $volumes := list }}
{{- range include "seatgate.volumes" . | fromYamlArray }}
  {{- if eq .name "config" }}
    {{- $volumes = append $volumes (dict "name" .name "configMap" (dict "name" $name)) }}
  {{- else if and .persistentVolumeClaim (not .persistentVolumeClaim.readOnly) }}
    {{- /* The running pod holds the claim, perhaps on another node. */}}
    {{- $volumes = append $volumes (dict "name" .name "emptyDir" dict) }}
  {{- else }}
    {{- $volumes = append $volumes . }}
  {{- end }}
{{- end -}}
# A running gateway ignores a bad configuration, and its next start would fail. So an upgrade checks a copy first.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- toYaml $metadata | nindent 2 }}
  annotations:
    {{- toYaml $hook | nindent 4 }}
    helm.sh/hook-weight: "-1"
data:
  {{- include "seatgate.configFiles" . | nindent 2 }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- toYaml $metadata | nindent 2 }}
  annotations:
    {{- toYaml $hook | nindent 4 }}
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      {{- /* A mesh's proxy would keep the Job from ending, and the check uses no network. */}}
      labels:
        {{- merge (dict "sidecar.istio.io/inject" "false") $labels $pod.labels | toYaml | nindent 8 }}
      annotations:
        {{- merge (dict "linkerd.io/inject" "disabled") $pod.annotations | toYaml | nindent 8 }}
    spec:
      restartPolicy: Never
      {{- /* The chart's own account may not exist before this upgrade. */}}
      {{- if not .Values.serviceAccount.create }}
      serviceAccountName: {{ .Values.serviceAccount.name | quote }}
      {{- end }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        {{- include "seatgate.podSecurityContext" . | nindent 8 }}
      {{- range $key, $value := pick $pod "imagePullSecrets" "nodeSelector" "tolerations" "priorityClassName" }}
      {{- with $value }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- with dig "affinity" "nodeAffinity" dict $pod }}
      affinity:
        nodeAffinity: {{ toJson . }}
      {{- end }}
      containers:
        - {{ toYaml $container | indent 10 | trim }}
      volumes:
        {{- toYaml $volumes | nindent 8 }}
{{- end }}
