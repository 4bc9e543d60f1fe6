{{- range $part := list "safekeeper" "pageserver" "compute" "router" "controller" }}
---
{{ include "flint.part" (list $ (set (include (print "flint." $part) $ | fromYaml) "part" $part)) }}
{{- end }}

{{- define "flint.safekeeper" }}
isStorage: true
ports: {http: 7100, push: 7101, replication: 7102, raft: 7103}
secrets:
  token: {{ include "flint.name" . }}-storage-token
  tls: {{ include "flint.name" . }}-tls-services
env:
  FLINT_TOKEN_FILE: /secrets/token/storage-token
  FLINT_LISTEN_PUSH: 0.0.0.0:7101
  FLINT_LISTEN_REPLICATION: 0.0.0.0:7102
  FLINT_LISTEN_RAFT: 0.0.0.0:7103
{{- end }}

{{- define "flint.pageserver" }}
isStorage: true
ports: {http: 7420, pages: 7421}
secrets:
  token: {{ include "flint.name" . }}-storage-token
  tls: {{ include "flint.name" . }}-tls-services
env:
  FLINT_TOKEN_FILE: /secrets/token/storage-token
  FLINT_LISTEN_PAGES: 0.0.0.0:7421
  FLINT_MEMORY_MB: {{ .Values.pageserver.memoryMegabytes }}
{{- end }}

{{- define "flint.compute" }}
ports: {http: 7430}
secrets:
  tls: {{ include "flint.name" . }}-tls-agents
  sql: {{ include "flint.name" . }}-tls-compute
env:
  FLINT_TOKEN_FILE: /secrets/token/agent-token
  FLINT_LISTEN_SQL: 0.0.0.0
  FLINT_SQL_TLS: /secrets/sql
  FLINT_SANDBOX: "on"
  FLINT_STOP_COMPUTES: "true"
{{- end }}

{{- define "flint.router" }}
ports: {http: 7440, sql: 5432}
secrets:
  token: {{ include "flint.name" . }}-router-token
  tls: {{ include "flint.name" . }}-tls-agents
  sql: {{ .Values.router.tlsSecret | default (print (include "flint.name" .) "-tls-router") | quote }}
env:
  FLINT_TOKEN_FILE: /secrets/token/router-token
  FLINT_LISTEN_HTTP: $(POD_IP):7440
  FLINT_LISTEN_SQL: 0.0.0.0:5432
  FLINT_SQL_TLS: /secrets/sql
{{- end }}

{{- define "flint.controller" }}
isStorage: true
ports: {http: 7400}
secrets:
  keys: {{ include "flint.name" . }}-keys
  tls: {{ include "flint.name" . }}-tls-services
  api: {{ include "flint.name" . }}-tls-api
env:
  FLINT_TOKEN_FILE: /secrets/keys/api-token
  FLINT_STORAGE_TOKEN_FILE: /secrets/keys/storage-token
  FLINT_PASSWORD_KEY_FILE: /secrets/keys/password-key
  FLINT_API_TLS: /secrets/api
  FLINT_ADVERTISE_HTTP: $(FLINT_NAME).{{ include "flint.host" (list . "controller") }}:7400
  FLINT_ROUTER_ADDRESS: {{ include "flint.sqlAddress" . | quote }}
  FLINT_ROUTER_SSLMODE: {{ .Values.router.sslmode }}
  FLINT_FIRST_TENANT: {{ quote .Values.firstTenant }}
  # For the flint command in this container
  FLINT_API: https://localhost:7400
{{- end }}
