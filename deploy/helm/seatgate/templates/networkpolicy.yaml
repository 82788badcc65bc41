{{- if .Values.networkPolicy.enabled -}}
# The backend believes the identity header of whoever reaches its port, so only the gateway's is open.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "seatgate.metadata" . | nindent 2 }}
  annotations:
    # The backend outlives an uninstall by drainSeconds, and must not be open meanwhile.
    helm.sh/resource-policy: keep
spec:
  podSelector:
    matchLabels:
      {{- include "seatgate.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: {{ int .Values.gateway.port }}
      {{- with .Values.networkPolicy.from }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- with .Values.networkPolicy.metricsFrom }}
    - ports:
        - port: {{ int $.Values.gateway.adminPort }}
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
{{- range $labels := .Values.networkPolicy.upstreams }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ printf "%s-upstream-%s" (include "seatgate.name" $) (toJson $labels | sha256sum | trunc 8) | quote }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "seatgate.labels" $ | nindent 4 }}
  annotations:
    # Those pods outlive an uninstall, and still believe the header.
    helm.sh/resource-policy: keep
spec:
  podSelector:
    matchLabels:
      {{- toYaml $labels | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "seatgate.selector" $ | nindent 14 }}
{{- end }}
{{- end }}
