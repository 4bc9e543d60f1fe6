# Build the image first, with "make image" or in a package with "docker build --tag flint .".
# docs/compose.md explains this file, and .env.example has its settings.
x-health: &health
  test: flint health 127.0.0.1:7000
  interval: 2s
  timeout: 5s
  retries: 5
  start_period: 5m

x-service: &service
  image: ${FLINT_IMAGE:-flint}
  init: true
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp, /var/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # Compose stops a service before those that it depends on: the router, the controller, the computes, the
  # page server, and last the safekeepers. An agent that has to force its computes can take 100 seconds.
  # Raise this if the primaries need longer to save their unlogged tables.
  stop_grace_period: 2m
  healthcheck: *health
  logging: {driver: json-file, options: {max-size: 50m, max-file: "3"}}

# The first service to start generates the storage token.
x-common: &common
  FLINT_TOKEN_FILE: /secrets/storage-token
  FLINT_LISTEN_HTTP: 0.0.0.0:7000
  FLINT_LOG_FORMAT: ${FLINT_LOG_FORMAT:-text}
  FLINT_TLS: ${FLINT_TLS:-}

# An AWS_* variable reaches the containers only if it is set, in .env or in the shell.
x-objects: &objects
  FLINT_OBJECT_STORE: ${FLINT_OBJECT_STORE:-/objects}
  AWS_ACCESS_KEY_ID:
  AWS_SECRET_ACCESS_KEY:
  AWS_SESSION_TOKEN:
  AWS_REGION:
  AWS_DEFAULT_REGION:
  AWS_ENDPOINT:
  AWS_ENDPOINT_URL:
  AWS_ENDPOINT_URL_S3:
  AWS_ENDPOINT_URL_STS:
  AWS_ROLE_ARN:
  AWS_ROLE_SESSION_NAME:
  AWS_WEB_IDENTITY_TOKEN_FILE:
  AWS_CONTAINER_CREDENTIALS_RELATIVE_URI:
  AWS_CONTAINER_CREDENTIALS_FULL_URI:
  AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE:
  AWS_METADATA_ENDPOINT:
  AWS_IMDSV1_FALLBACK:
  AWS_SERVER_SIDE_ENCRYPTION:
  AWS_SSE_KMS_KEY_ID:
  AWS_SSE_BUCKET_KEY_ENABLED:
  AWS_SSE_CUSTOMER_KEY_BASE64:
  AWS_VIRTUAL_HOSTED_STYLE_REQUEST:
  AWS_S3_EXPRESS:
  AWS_REQUEST_PAYER:
  AWS_CHECKSUM_ALGORITHM:
  AWS_UNSIGNED_PAYLOAD:
  AWS_DISABLE_BULK_DELETE:
  AWS_ALLOW_HTTP:
  AWS_PROXY_URL:
  AWS_PROXY_CA_CERTIFICATE:
  AWS_PROXY_EXCLUDES:

x-safekeeper: &safekeeper
  <<: *service
  environment:
    <<: [*common, *objects]
    FLINT_LISTEN_PUSH: 0.0.0.0:7101
    FLINT_LISTEN_REPLICATION: 0.0.0.0:7102
    FLINT_LISTEN_RAFT: 0.0.0.0:7103
    FLINT_MEMBER: 1=safekeeper-1:7103,2=safekeeper-2:7103,3=safekeeper-3:7103
    FLINT_CONTROLLER: ${FLINT_CONTROLLER:-http://controller:7400}
    FLINT_CA_FILE: ${FLINT_CA_FILE:-}

# It stops before storage does.
x-compute: &compute
  <<: *service
  # Its disk is only a cache, which no other host may share. So /data is in the container's own
  # layer, and goes when the container does. The programs there belong to root.
  read_only: false
  command: flint-agent --listen-sql 0.0.0.0 --stop-computes
  # Docker's profiles forbid the namespaces of a sandbox. The container still has no capability, and
  # each sandbox has a seccomp filter of its own.
  security_opt: ["no-new-privileges:true", "seccomp:unconfined", "apparmor:unconfined"]
  environment:
    <<: *common
    FLINT_TOKEN_FILE: /secrets/agent-token
    FLINT_SQL_TLS: ${FLINT_SQL_TLS:-}
    FLINT_SANDBOX:
    FLINT_SANDBOX_SHARE:
    FLINT_TRUSTED_TENANTS:
    FLINT_ALLOW_OUTBOUND:
    FLINT_EXTENSION_CONTROL_PATH:
    FLINT_DYNAMIC_LIBRARY_PATH:
  volumes: ["agent-secrets:/secrets"]
  shm_size: 1g
  depends_on: [safekeeper-1, safekeeper-2, safekeeper-3, pageserver]

services:
  safekeeper-1:
    <<: *safekeeper
    command: flint-safekeeper --id 1
    volumes: ["safekeeper-1:/data", "objects:/objects", "secrets:/secrets"]

  safekeeper-2:
    <<: *safekeeper
    command: flint-safekeeper --id 2
    volumes: ["safekeeper-2:/data", "objects:/objects", "secrets:/secrets"]

  safekeeper-3:
    <<: *safekeeper
    command: flint-safekeeper --id 3
    volumes: ["safekeeper-3:/data", "objects:/objects", "secrets:/secrets"]

  pageserver:
    <<: *service
    command: flint-pageserver --listen-pages 0.0.0.0:7421
    environment:
      <<: [*common, *objects]
      FLINT_MEMORY_MB: ${FLINT_MEMORY_MB:-1024}
      FLINT_DISK_MEGABYTES:
    volumes: ["pageserver:/data", "objects:/objects", "secrets:/secrets"]
    depends_on: [safekeeper-1, safekeeper-2, safekeeper-3]

  # It gets the first primary.
  compute-0: *compute

  # For more: docker compose up -d --scale compute=3
  compute: *compute

  controller:
    <<: *service
    # In a package's folder, "docker compose build" makes the image of all the services.
    build: {context: ., args: {EXTRA_PACKAGES: "${FLINT_EXTRA_PACKAGES:-}"}}
    command: flint-controller --first-tenant
    environment:
      <<: [*common, *objects]
      FLINT_LISTEN_HTTP: 0.0.0.0:7400
      FLINT_TOKEN_FILE: /data/api-token
      FLINT_STORAGE_TOKEN_FILE: /secrets/storage-token
      FLINT_AGENT_TOKEN_FILE: /agent-secrets/agent-token
      FLINT_SAFEKEEPER_HTTP: safekeeper-1:7000,safekeeper-2:7000,safekeeper-3:7000
      FLINT_SAFEKEEPER_PUSH: safekeeper-1:7101,safekeeper-2:7101,safekeeper-3:7101
      FLINT_SAFEKEEPER_REPLICATION: safekeeper-1:7102,safekeeper-2:7102,safekeeper-3:7102
      FLINT_PAGESERVER_HTTP: pageserver:7000
      FLINT_PAGESERVER_PAGES: pageserver:7421
      FLINT_FIND_AGENTS: compute-0:7000,compute:7000
      FLINT_ROUTER_ADDRESS: ${FLINT_SQL_HOST:-127.0.0.1}:${FLINT_SQL_PORT:-25432}
      FLINT_ROUTER_SSLMODE: ${FLINT_ROUTER_SSLMODE:-}
      FLINT_ROUTER_TOKEN_FILE: /router-secrets/router-token
      FLINT_API_TLS: ${FLINT_API_TLS:-}
      # For the flint command in this container
      FLINT_API: ${FLINT_API:-http://localhost:7400}
      FLINT_CA_FILE: ${FLINT_CA_FILE:-}
      FLINT_EXTENSION_CONTROL_PATH:
      FLINT_DYNAMIC_LIBRARY_PATH:
    healthcheck:
      <<: *health
      test: flint health $$FLINT_API
    ports: ["${FLINT_PUBLISH_ON:-127.0.0.1}:${FLINT_API_PORT:-7400}:7400"]
    # "flint import" keeps its copy of the source in /var/tmp, so that is on disk here.
    tmpfs: [/tmp]
    volumes:
      - controller:/data
      - objects:/objects
      - secrets:/secrets
      - agent-secrets:/agent-secrets
      - router-secrets:/router-secrets
      - scratch:/var/tmp
    depends_on: [compute-0, compute]

  # Every branch's URL leads here. The controller writes its token.
  router:
    <<: *service
    command: flint-router --name router
    environment:
      <<: *common
      FLINT_TOKEN_FILE: /secrets/router-token
      FLINT_LISTEN_SQL: 0.0.0.0:${FLINT_SQL_PORT:-25432}
      FLINT_SQL_TLS: ${FLINT_SQL_TLS:-}
      FLINT_CONTROLLER: ${FLINT_CONTROLLER:-http://controller:7400}
      FLINT_CA_FILE: ${FLINT_CA_FILE:-}
    ports: ["${FLINT_PUBLISH_ON:-127.0.0.1}:${FLINT_SQL_PORT:-25432}:${FLINT_SQL_PORT:-25432}"]
    volumes: ["router:/data", "router-secrets:/secrets"]
    depends_on:
      controller: {condition: service_healthy}

volumes:
  safekeeper-1:
  safekeeper-2:
  safekeeper-3:
  pageserver:
  controller:
  objects:
  secrets:
  agent-secrets:
  router:
  router-secrets:
  scratch:
