{{- if include "seatgate.replicated" . -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "seatgate.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "seatgate.selector" . | nindent 6 }}
{{- end }}
