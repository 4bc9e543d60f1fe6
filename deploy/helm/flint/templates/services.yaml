apiVersion: v1
kind: Service
metadata:
  {{- include "flint.metadata" (list . "sql") | nindent 2 }}
  annotations: {{ toJson .Values.router.service.annotations }}
spec:
  type: {{ .Values.router.service.type }}
  {{- if ne .Values.router.service.type "ClusterIP" }}
  # Host rules need the client's own address.
  externalTrafficPolicy: Local
  {{- end }}
  selector:
    {{- include "flint.selector" (list . "router") | nindent 4 }}
  ports: [{name: sql, port: {{ .Values.router.service.port }}, targetPort: sql}]
---
apiVersion: v1
kind: Service
metadata:
  {{- include "flint.metadata" (list . "api") | nindent 2 }}
spec:
  selector:
    {{- include "flint.selector" (list . "controller") | nindent 4 }}
  ports: [{name: https, appProtocol: https, port: 7400, targetPort: http}]
