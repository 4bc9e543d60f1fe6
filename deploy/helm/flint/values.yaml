# docs/kubernetes.md says how to install and run this chart.

image:
  # Where you have pushed the image that "make image" builds. Required.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Debian packages of extensions, such as postgresql-18-pgvector. Each compute host and controller installs
# them as it starts, in a container that is root. docs/extensions.md compares this with building them into the image.
extraPackages: []

objectStore:
  # s3://BUCKET/PREFIX[?endpoint=URL&region=NAME]. Required, and fixed once there is data.
  url: ""
  # Give the credentials in one of these three ways. Compute hosts and routers never get them.
  # 1. A role that trusts this cluster's tokens for the service account RELEASE-storage:
  identity:
    roleArn: ""
    audience: sts.amazonaws.com
    # Only for a service other than AWS
    stsEndpoint: ""
  # 2. Annotations of that service account, for a cloud that injects the identity itself:
  serviceAccountAnnotations: {}
  # 3. A Secret of yours whose keys are AWS_* variables:
  credentialsSecret: ""
  # A Secret of yours with a ca.crt, if no public authority has signed the service's certificate
  caSecret: ""

# Whether the first start creates the tenant "default", with a primary and a replica
firstTenant: true
logFormat: json

clusterDomain: cluster.local
# How long the cluster's DNS may go on giving a replaced pod's old address. A new pod is not ready
# for this long, so that the next one is not taken away before all can reach this one.
dnsCacheSeconds: 30

spread:
  # Two safekeepers on one node would lose their disks together. Turn this off only for a trial.
  safekeepersOnSeparateNodes: true
  # DoNotSchedule keeps a pod waiting rather than crowd a zone, and needs every node to have a zone.
  zones: ScheduleAnyway

# Each of the five parts also takes nodeSelector, tolerations, priorityClassName, podAnnotations,
# and env, which is a map of further variables, such as FLINT_FAILOVER_SECONDS.
safekeeper:
  replicas: 3
  resources: {requests: {cpu: "1", memory: 1Gi}}
  # Kubernetes does not let these two change after the install.
  storage: {size: 20Gi, className: ""}

pageserver:
  replicas: 2
  # Keep this at no more than half of the memory that it requests.
  memoryMegabytes: 2048
  resources: {requests: {cpu: "1", memory: 4Gi}}
  storage: {size: 100Gi, className: ""}

controller:
  replicas: 2
  resources: {requests: {cpu: 250m, memory: 512Mi}}
  storage: {size: 10Gi, className: ""}
  # Further names for the API's certificate, which is made at the install
  hosts: []

compute:
  replicas: 3
  resources: {requests: {cpu: "2", memory: 8Gi}, limits: {memory: 8Gi}}
  # With a size, each pod gets a volume of its own that goes with it. Otherwise it uses the node's disk.
  storage: {size: "", className: ""}
  # How long a pod may take to move its endpoints away
  drainSeconds: 900
  # The runtime's default profiles forbid the user namespaces of a sandbox. If your nodes have
  # profiles that allow them, name those here, with the type Localhost.
  seccompProfile: {type: Unconfined}
  appArmorProfile: {type: Unconfined}

router:
  replicas: 2
  resources: {requests: {cpu: 500m, memory: 256Mi}}
  # The HOST:PORT in every branch's URL. The default is the Service's name inside the cluster.
  address: ""
  sslmode: require
  # A Secret of yours with tls.crt and tls.key, in place of the generated one
  tlsSecret: ""
  service:
    type: ClusterIP
    port: 5432
    annotations: {}

networkPolicy:
  enabled: true
  # Each of these is a list of NetworkPolicy peers. The first two allow anyone while they are empty.
  sqlClients: []
  apiClients: []
  # Who may read every service's /metrics
  prometheus: []
  # Who may use endpoints' own URLs and the URLs for WAL, which bypass the routers
  directClients: []
  # Where subscriptions and foreign servers may connect to, if their tenant is allowed to
  computeEgress: []

monitoring:
  # PodMonitors and alert rules for the Prometheus Operator, and the dashboard in a ConfigMap
  enabled: false
  # The labels by which your Prometheus selects them
  labels: {}
  dashboardLabels: {grafana_dashboard: "1"}

secrets:
  # add, switch or drop: the step of replacing every secret that this upgrade takes
  rotationStep: ""
  # How long that upgrade then waits for the kubelets to pass the change on
  stepSeconds: 180

# How long an install or an upgrade may take to replace the pods
rollSeconds: 7200
