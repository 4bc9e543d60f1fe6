{{- /*
A Job makes the Secrets, and not Helm. So they are the same at every upgrade, also under "helm template",
they are not in Helm's records, and they outlast "helm uninstall" as the data does.
*/}}
{{- $name := include "flint.name" . }}
{{- $hook := dict "helm.sh/hook" "pre-install,pre-upgrade" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- $all := "keys tls-services tls-agents tls-api tls-router tls-compute storage-token router-token compute-tokens client" }}
{{- $write := include "flint.rule" (list . "" "secrets" "get, create, patch" $all) | fromYaml }}
{{ include "flint.account" (list . "secrets" (merge (dict "helm.sh/hook-weight" "-1") $hook) (list $write)) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "flint.metadata" (list . "secrets") | nindent 2 }}
  annotations: {{ toJson $hook }}
spec:
  backoffLimit: 2
  activeDeadlineSeconds: {{ add 900 .Values.secrets.stepSeconds }}
  template:
    metadata:
      labels:
        {{- include "flint.selector" (list . "secrets") | nindent 8 }}
    spec:
      {{- include "flint.pod" . | nindent 6 }}
      {{- range $key, $value := pick .Values.controller "nodeSelector" "tolerations" }}
      {{ $key }}: {{ toJson $value }}
      {{- end }}
      serviceAccountName: {{ $name }}-secrets
      restartPolicy: Never
      containers:
        - name: secrets
          command:
            - flint-kubernetes
            - secrets
            - {{ $name }}
            {{- $api := include "flint.host" (list . "api") }}
            {{- $controllers := include "flint.host" (list . "controller") }}
            {{- range concat (list $api $controllers (print "*." $controllers)) .Values.controller.hosts }}
            - {{ print "--api-host=" . | quote }}
            {{- end }}
            {{- range list (include "flint.host" (list . "sql")) (include "flint.sqlAddress" . | splitList ":" | first) | uniq }}
            - {{ print "--router-host=" . | quote }}
            {{- end }}
            - --compute-host=*.{{ include "flint.host" (list . "compute") }}
            {{- with .Values.secrets.rotationStep }}
            - --step={{ . }}
            - --step-seconds={{ $.Values.secrets.stepSeconds }}
            {{- end }}
          {{- include "flint.container" . | nindent 10 }}
          resources: {requests: {cpu: 10m, memory: 32Mi}}
          volumeMounts:
            - {name: kubernetes, mountPath: /kubernetes, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        {{- include "flint.kubernetesVolume" . | nindent 8 }}
        - {name: tmp, emptyDir: {medium: Memory}}
