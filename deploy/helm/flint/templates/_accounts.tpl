{{/* A service account with its role. It takes a list of the context, a name, annotations and rules. */}}
{{- define "flint.account" -}}
{{- $own := slice . 0 2 }}
{{- $name := printf "%s-%s" (include "flint.name" (first .)) (index . 1) -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "flint.metadata" $own | nindent 2 }}
  annotations: {{ index . 2 | toJson }}
automountServiceAccountToken: false
{{- with $rules := index . 3 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "flint.metadata" $own | nindent 2 }}
  annotations: {{ index $ 2 | toJson }}
rules: {{ toJson $rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "flint.metadata" $own | nindent 2 }}
  annotations: {{ index $ 2 | toJson }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ (first $).Release.Namespace | quote }}}]
{{- end }}
{{- end }}

{{/* A rule for some of the chart's objects. It takes the context, a group, a resource, verbs and names. */}}
{{- define "flint.rule" -}}
apiGroups: [{{ index . 1 | quote }}]
resources: [{{ index . 2 }}]
verbs: [{{ index . 3 }}]
resourceNames:
  {{- range splitList " " (index . 4) }}
  - {{ include "flint.name" (first $) }}-{{ . }}
  {{- end }}
{{- end }}
