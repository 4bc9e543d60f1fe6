{{- /* This Job replaces outdated pods in order, and ends when all are ready. Its role is no hook, so that it can go on if Helm stops waiting. */}}
{{- $name := include "flint.name" . }}
{{- $sets := include "flint.rule" (list . "apps" "statefulsets" "get" "safekeeper pageserver compute router controller") | fromYaml }}
{{- $pods := dict "apiGroups" (list "") "resources" (list "pods") "verbs" (list "list") }}
{{- $evict := dict "apiGroups" (list "") "resources" (list "pods/eviction") "verbs" (list "create") }}
{{ include "flint.account" (list . "roll" dict (list $sets $pods $evict)) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "flint.metadata" (list . "roll") | nindent 2 }}
  annotations:
    helm.sh/hook: post-install,post-upgrade,post-rollback
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  activeDeadlineSeconds: {{ int64 .Values.rollSeconds }}
  template:
    metadata:
      labels:
        {{- include "flint.selector" (list . "roll") | nindent 8 }}
    spec:
      {{- include "flint.pod" . | nindent 6 }}
      {{- range $key, $value := pick .Values.controller "nodeSelector" "tolerations" }}
      {{ $key }}: {{ toJson $value }}
      {{- end }}
      serviceAccountName: {{ $name }}-roll
      restartPolicy: Never
      containers:
        - name: roll
          command:
            - flint-kubernetes
            - roll
            - {{ $name }}
            - --controller=https://{{ include "flint.host" (list . "controller") }}:7400
            - --ca-file=/secrets/api-ca.crt
            - --token-file=/secrets/api-token
          {{- include "flint.container" . | nindent 10 }}
          resources: {requests: {cpu: 10m, memory: 32Mi}}
          volumeMounts:
            - {name: kubernetes, mountPath: /kubernetes, readOnly: true}
            - {name: secrets, mountPath: /secrets, readOnly: true}
      volumes:
        {{- include "flint.kubernetesVolume" . | nindent 8 }}
        - name: secrets
          projected:
            sources:
              - secret: {name: {{ $name }}-keys, items: [{key: api-token, path: api-token}]}
              - secret: {name: {{ $name }}-client}
