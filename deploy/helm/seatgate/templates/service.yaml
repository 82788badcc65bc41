apiVersion: v1
kind: Service
metadata:
  {{- include "seatgate.metadata" . | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  {{- $hasSessions := and .Values.backend.stateful (include "seatgate.isSidecar" .) }}
  {{- range .Values.routes }}
    {{- /* The gateway itself holds these routes' sessions. */}}
    {{- $hasSessions = or $hasSessions .command (eq (.transport | default "") "sse") }}
  {{- end }}
  {{- if and $hasSessions (include "seatgate.replicated" .) }}
  sessionAffinity: ClientIP
  {{- end }}
  selector:
    {{- include "seatgate.selector" . | nindent 4 }}
  ports:
    - name: mcp
      port: {{ int .Values.service.port }}
      # A number, because not every controller looks for a named port among the sidecars.
      targetPort: {{ int .Values.gateway.port }}
      appProtocol: {{ empty .Values.config.tls | ternary "http" "https" }}
