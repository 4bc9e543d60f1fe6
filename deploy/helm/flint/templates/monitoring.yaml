{{- if .Values.monitoring.enabled }}
{{- $name := include "flint.name" . }}
{{- /* Each row is a part, its role, the authority of its certificate, and a name that the certificate has. */}}
{{- range $row := list
  (list "safekeeper" "safekeeper" "services" "flint")
  (list "pageserver" "pageserver" "services" "flint")
  (list "compute" "agent" "agent" "flint-agent")
  (list "router" "router" "agent" "flint-agent")
  (list "controller" "controller" "api" "localhost") }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "flint.metadata" (list $ (first $row)) | nindent 2 }}
    {{- with $.Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "flint.selector" (list $ (first $row)) | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      interval: 15s
      scheme: https
      authorization: {credentials: {name: {{ $name }}-client, key: metrics-token}}
      tlsConfig:
        ca: {secret: {name: {{ $name }}-client, key: {{ index $row 2 }}-ca.crt}}
        serverName: {{ last $row }}
      relabelings:
        - {targetLabel: job, replacement: flint}
        - {targetLabel: fleet, replacement: {{ $.Release.Namespace }}/{{ $name }}}
        - {targetLabel: service_role, replacement: {{ index $row 1 }}}
        - {targetLabel: instance, sourceLabels: [pod]}
        # Computes' metrics have a label "endpoint", which the operator's own would displace.
        - {action: labeldrop, regex: endpoint|pod|container}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "flint.metadata" (list . "alerts") | nindent 2 }}
    {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- .Files.Get "files/alerts.yml" | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "flint.metadata" (list . "dashboard") | nindent 2 }}
    {{- with .Values.monitoring.dashboardLabels }}{{ toYaml . | nindent 4 }}{{ end }}
data:
  flint.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
