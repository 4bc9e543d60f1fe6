{{/*
One part of Flint: a StatefulSet, the Service that names its pods, and its disruption budget.
It takes a list of the chart's context and a description with these keys:

  part       The part's name, which is also its key in the values
  ports      Each port by name. "http" has the probes and the metrics.
  secrets    The Secrets that it gets, each by its folder under /secrets
  isStorage  Whether it has a lasting volume, and the object store's credentials
  env        Its own variables

No pod's template depends on a number of replicas, so scaling restarts nothing.
*/}}
{{- define "flint.part" -}}
{{- $ := first . }}
{{- $it := last . }}
{{- $name := include "flint.name" $ }}
{{- $own := list $ $it.part }}
{{- $values := get $.Values $it.part }}
{{- $store := $.Values.objectStore }}
{{- $isCompute := eq $it.part "compute" }}
{{- /* "flint import" runs Postgres in a controller's pod. */}}
{{- $hasPackages := and $.Values.extraPackages (has $it.part (list "compute" "controller")) }}
{{- $secrets := merge (dict "client" (print $name "-client")) $it.secrets }}
{{- $env := dict
  "FLINT_DIR" "/data/flint"
  "FLINT_LOG_FORMAT" $.Values.logFormat
  "FLINT_LISTEN_HTTP" (printf "0.0.0.0:%v" $it.ports.http)
  "FLINT_TLS" "/secrets/tls"
  "FLINT_ADVERTISE_HOST" (print "$(FLINT_NAME)." (include "flint.host" $own))
  "FLINT_CONTROLLER" (printf "https://%s:7400" (include "flint.host" (list $ "controller")))
  "FLINT_CA_FILE" "/secrets/client/api-ca.crt" }}
{{- if $it.isStorage }}
  {{- $_ := set $env "FLINT_OBJECT_STORE" (required "objectStore.url must name an S3 bucket, as s3://BUCKET/PREFIX" $store.url) }}
  {{- with $store.identity.roleArn }}
    {{- $_ := merge $env (dict "AWS_ROLE_ARN" . "AWS_WEB_IDENTITY_TOKEN_FILE" "/identity/token") }}
  {{- end }}
  {{- with $store.identity.stsEndpoint }}
    {{- $_ := set $env "AWS_ENDPOINT_URL_STS" . }}
  {{- end }}
  {{- with $store.caSecret }}
    {{- $_ := set $secrets "object-store" . }}
    {{- $_ := set $env "SSL_CERT_FILE" "/secrets/object-store/ca.crt" }}
  {{- end }}
{{- end -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "flint.metadata" $own | nindent 2 }}
spec:
  clusterIP: None
  # Safekeepers and controllers become ready only by reaching each other.
  publishNotReadyAddresses: true
  selector:
    {{- include "flint.selector" $own | nindent 4 }}
  ports: [{name: http, port: {{ $it.ports.http }}}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "flint.metadata" $own | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "flint.selector" $own | nindent 6 }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "flint.metadata" $own | nindent 2 }}
spec:
  replicas: {{ $values.replicas }}
  serviceName: {{ $name }}-{{ $it.part }}
  podManagementPolicy: Parallel
  # The Job in roll.yaml replaces the pods, because the order spans the StatefulSets.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels:
      {{- include "flint.selector" $own | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "flint.selector" $own | nindent 8 }}
      {{- with $values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "flint.pod" $ | nindent 6 }}
      serviceAccountName: {{ $name }}-{{ $it.isStorage | default false | ternary "storage" "frontend" }}
      terminationGracePeriodSeconds: {{ $isCompute | ternary $.Values.compute.drainSeconds 900 }}
      {{- range $key, $value := pick $values "nodeSelector" "tolerations" "priorityClassName" }}
      {{ $key }}: {{ toJson $value }}
      {{- end }}
      {{- $peers := dict "matchLabels" (include "flint.selector" $own | fromYaml) | toJson }}
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: {{ $.Values.spread.zones }}
          labelSelector: {{ $peers }}
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {{ $peers }}
      {{- if and (eq $it.part "safekeeper") $.Values.spread.safekeepersOnSeparateNodes }}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {topologyKey: kubernetes.io/hostname, labelSelector: {{ $peers }}}
      {{- end }}
      {{- if $hasPackages }}
      # This installs them in its own copy of the image, and hands the result to the service. It gets no secret.
      initContainers:
        - name: packages
          command:
            - sh
            - -ec
            - /opt/flint/deploy/install-packages "$0"; cp -a /usr /etc/alternatives /etc/ld.so.cache /packages/
            - {{ join " " $.Values.extraPackages | quote }}
          {{- include "flint.image" $ | nindent 10 }}
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            runAsGroup: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN, DAC_OVERRIDE, FOWNER, FSETID, SETGID, SETUID]}
          resources: {{ toJson $values.resources }}
          volumeMounts: [{name: packages, mountPath: /packages}]
      {{- end }}
      containers:
        - name: {{ $it.part }}
          command: [flint-kubernetes, run, {{ $it.part }}]
          {{- include "flint.container" $ | nindent 10 }}
            {{- if $isCompute }}
            seccompProfile: {{ toJson $values.seccompProfile }}
            appArmorProfile: {{ toJson $values.appArmorProfile }}
            {{- end }}
          resources: {{ toJson $values.resources }}
          ports:
            {{- range $port, $number := $it.ports }}
            - {name: {{ $port }}, containerPort: {{ $number }}}
            {{- end }}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: FLINT_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - name: POD_ZONE
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['topology.kubernetes.io/zone']"}}
            {{- range $variable, $value := mergeOverwrite $env $it.env (default dict $values.env) }}
            - {name: {{ quote $variable }}, value: {{ include "flint.text" $value | quote }}}
            {{- end }}
          {{- if and $it.isStorage $store.credentialsSecret }}
          envFrom: [{secretRef: {name: {{ quote $store.credentialsSecret }}}}]
          {{- end }}
          # Only /live restarts a container, and it does not depend on any other service.
          startupProbe:
            httpGet: {scheme: HTTPS, port: http, path: /live}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 1800
          livenessProbe:
            httpGet: {scheme: HTTPS, port: http, path: /live}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {scheme: HTTPS, port: http, path: /health}
            initialDelaySeconds: {{ eq $it.part "router" | ternary 0 $.Values.dnsCacheSeconds }}
            periodSeconds: 2
            timeoutSeconds: 5
          {{- if eq $it.part "router" }}
          # New clients still arrive until every node has taken the pod out of the Service.
          lifecycle: {preStop: {sleep: {seconds: 5}}}
          {{- end }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: tmp, mountPath: /var/tmp}
            {{- if $hasPackages }}
            {{- range list "/usr" "/etc/alternatives" "/etc/ld.so.cache" }}
            - {name: packages, subPath: {{ base . }}, mountPath: {{ . }}, readOnly: true}
            {{- end }}
            {{- end }}
            {{- range $folder, $_ := $secrets }}
            - {name: {{ $folder }}, mountPath: /secrets/{{ $folder }}, readOnly: true}
            {{- end }}
            {{- if $it.isStorage }}
            - {name: kubernetes, mountPath: /kubernetes, readOnly: true}
            {{- if $store.identity.roleArn }}
            - {name: identity, mountPath: /identity, readOnly: true}
            {{- end }}
            {{- end }}
            {{- if $isCompute }}
            - {name: token, mountPath: /secrets/token, readOnly: true}
        # A pod cannot mount a key that depends on its name and still follow changes to it. This
        # container passes that one key on, so that the agent's has no other host's token.
        - name: token
          command:
            - sh
            - -c
            - |
              trap exit TERM
              while :; do
                cmp -s "/all/$POD" /own/agent-token || { cp "/all/$POD" /own/new && mv /own/new /own/agent-token; }
                sleep 2 & wait
              done
          {{- include "flint.container" $ | nindent 10 }}
          resources: {requests: {cpu: 5m, memory: 16Mi}, limits: {memory: 64Mi}}
          env: [{name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]
          volumeMounts:
            - {name: all-tokens, mountPath: /all, readOnly: true}
            - {name: token, mountPath: /own}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- if $hasPackages }}
        - {name: packages, emptyDir: {}}
        {{- end }}
        {{- range $folder, $secret := $secrets }}
        - {name: {{ $folder }}, secret: {secretName: {{ quote $secret }}, defaultMode: 288}}
        {{- end }}
        {{- if $isCompute }}
        - {name: all-tokens, secret: {secretName: {{ $name }}-compute-tokens, defaultMode: 288}}
        - {name: token, emptyDir: {medium: Memory}}
        {{- end }}
        {{- if and $isCompute $values.storage.size }}
        - name: data
          ephemeral:
            volumeClaimTemplate:
              spec:
                {{- include "flint.claim" $values.storage | nindent 16 }}
        {{- else if not $it.isStorage }}
        - {name: data, emptyDir: {}}
        {{- else }}
        {{- include "flint.kubernetesVolume" $ | nindent 8 }}
        {{- if $store.identity.roleArn }}
        - name: identity
          projected:
            sources: [{serviceAccountToken: {path: token, audience: {{ quote $store.identity.audience }}}}]
        {{- end }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: data}
      spec:
        {{- include "flint.claim" $values.storage | nindent 8 }}
        {{- end }}
{{- end }}
