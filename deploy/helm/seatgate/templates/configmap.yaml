apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "seatgate.metadata" . | nindent 2 }}
data:
  {{- include "seatgate.configFiles" . | nindent 2 }}
