{{- /* A pod that is told to stop reads its StatefulSet, to tell a restart from a scale-down. */}}
{{- $read := include "flint.rule" (list . "apps" "statefulsets" "get" "safekeeper pageserver controller") | fromYaml }}
{{ include "flint.account" (list . "storage" .Values.objectStore.serviceAccountAnnotations (list $read)) }}
---
{{- /* Compute hosts and routers have no rights, and no identity in a cloud. */}}
{{ include "flint.account" (list . "frontend" dict list) }}
