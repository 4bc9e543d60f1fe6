{{/* Every object's name begins with this. A pod's name is also its name among Flint's nodes. */}}
{{- define "flint.name" -}}
{{- $name := contains "flint" .Release.Name | ternary .Release.Name (printf "%s-flint" .Release.Name) }}
{{- if not (regexMatch "^[a-z][a-z0-9-]{0,39}$" $name) }}
{{- fail (printf "the name %q must begin with a letter, and have up to 40 letters, digits and hyphens" $name) }}
{{- end }}
{{- $name }}
{{- end }}

{{/* These take a list of the chart's context and a part, such as "router". */}}
{{- define "flint.host" -}}
{{- $ := first . }}
{{- printf "%s-%s.%s.svc.%s" (include "flint.name" $) (last .) $.Release.Namespace $.Values.clusterDomain }}
{{- end }}

{{- define "flint.selector" -}}
app.kubernetes.io/name: flint
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "flint.metadata" -}}
{{- $ := first . -}}
name: {{ include "flint.name" $ }}-{{ last . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "flint.selector" . | nindent 2 }}
{{- end }}

{{- define "flint.sqlAddress" -}}
{{- .Values.router.address | default (printf "%s:%v" (include "flint.host" (list . "sql")) .Values.router.service.port) }}
{{- end }}

{{/* Helm reads a number in a file as a float, and would print a large one with an exponent. */}}
{{- define "flint.text" -}}
{{- if kindIs "float64" . }}{{ int64 . }}{{ else }}{{ . }}{{ end }}
{{- end }}
