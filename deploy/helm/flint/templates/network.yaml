{{- if .Values.networkPolicy.enabled }}
{{- $given := .Values.networkPolicy }}
{{- $computes := dict "port" 20000 "endPort" 32767 }}
{{- /*
Each row is a part, one of its ports, and who may connect there: parts, and lists in the values.
*/}}
{{- $rows := list
  (list "safekeeper" 7100 "controller compute router pageserver safekeeper prometheus")
  (list "safekeeper" 7101 "compute controller")
  (list "safekeeper" 7102 "compute pageserver controller directClients")
  (list "safekeeper" 7103 "safekeeper")
  (list "pageserver" 7420 "controller compute prometheus")
  (list "pageserver" 7421 "compute")
  (list "compute" 7430 "controller prometheus directClients")
  (list "compute" $computes "router directClients")
  (list "router" 7440 "controller router prometheus")
  (list "router" 5432 "sqlClients")
  (list "controller" 7400 "controller compute router pageserver safekeeper roll prometheus apiClients") }}
{{- range $part := list "safekeeper" "pageserver" "compute" "router" "controller" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "flint.metadata" (list $ $part) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "flint.selector" (list $ $part) | nindent 6 }}
  ingress:
    {{- range $rows }}
    {{- if eq (first .) $part }}
    {{- $peers := list }}
    {{- $isOpen := false }}
    {{- range splitList " " (last .) }}
      {{- if hasKey $given . }}
        {{- $peers = concat $peers (get $given .) }}
        {{- $isOpen = or $isOpen (and (has . (list "sqlClients" "apiClients")) (empty (get $given .))) }}
      {{- else }}
        {{- $peers = append $peers (include "flint.peer" (list $ .) | fromYaml) }}
      {{- end }}
    {{- end }}
    - ports: [{{ include "flint.port" (index . 1) }}]
      {{- if not $isOpen }}
      from:
        {{- toYaml $peers | nindent 8 }}
      {{- end }}
    {{- end }}
    {{- end }}
  {{- if ne $part "compute" }}
  policyTypes: [Ingress]
  {{- else }}
  # The sandbox already confines a compute's connections. This also holds if one were to escape.
  policyTypes: [Ingress, Egress]
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- range $rows }}
    {{- if has "compute" (splitList " " (last .)) }}
    - ports: [{{ include "flint.port" (index . 1) }}]
      to: [{{ include "flint.peer" (list $ (first .)) | fromYaml | toJson }}]
    {{- end }}
    {{- end }}
    {{- with $given.computeEgress }}
    - to: {{ toJson . }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "flint.peer" }}
podSelector:
  matchLabels:
    {{- include "flint.selector" . | nindent 4 }}
{{- end }}

{{- define "flint.port" }}{{ kindIs "map" . | ternary . (dict "port" .) | toJson }}{{ end }}
