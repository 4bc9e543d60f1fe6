{{/* What all the chart's pods and containers have in common. */}}
{{- define "flint.pod" -}}
# Kubernetes would name its variables for Services FLINT_*, as Flint's settings are named.
enableServiceLinks: false
automountServiceAccountToken: false
dnsConfig: {options: [{name: ndots, value: "2"}]}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
securityContext:
  runAsNonRoot: true
  runAsUser: 7400
  runAsGroup: 7400
  fsGroup: 7400
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "flint.image" -}}
{{- $repository := required "image.repository must name the image that \"make image\" builds" .Values.image.repository -}}
image: {{ printf "%s:%s" $repository (include "flint.text" (.Values.image.tag | default .Chart.AppVersion)) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/* securityContext comes last, so that a container can add to it. */}}
{{- define "flint.container" -}}
{{ include "flint.image" . }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* A volume with the pod's token for the Kubernetes API. */}}
{{- define "flint.kubernetesVolume" -}}
- name: kubernetes
  projected:
    sources:
      - serviceAccountToken: {path: token}
      - configMap: {name: kube-root-ca.crt}
      - downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}
{{- end }}

{{- define "flint.claim" -}}
accessModes: [ReadWriteOnce]
resources: {requests: {storage: {{ required "storage.size is empty" .size | quote }}}}
{{- with .className }}
storageClassName: {{ quote . }}
{{- end }}
{{- end }}
