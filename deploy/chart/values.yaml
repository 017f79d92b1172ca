# docs/kubernetes.md has examples. A key that is not named here is an error.

image:
  # Required: where you pushed the result of `./dev image`.
  repository: ""
  # Default: the chart's appVersion. A digest, as sha256:..., takes its place.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# Who the pods run as. Set the first two to null where the platform assigns them, as OpenShift does.
user:
  runAsUser: 65532
  runAsGroup: 65532
  # Further groups, such as the one that may write to the batch's volume.
  supplementalGroups: []
  # Has Kubernetes give EVERY file of the batch's volume to this group, and let the group write it.
  # Set it only for a volume that holds nothing else.
  fsGroup: null

# Each Secret is mounted whole in a folder under this one, so that a changed Secret is seen.
secretsPath: /etc/shardwright

server:
  enabled: true
  # Not used when autoscaling is on.
  replicas: 2
  # Use "[::]" on a cluster that has only IPv6.
  host: 0.0.0.0
  ports:
    grpc: 50051
    # For the probes, which cannot speak TLS. It answers only health checks and reflection.
    health: 50052
    metrics: 9090
  # How long a stopping pod still takes calls, while its endpoint is being removed.
  drainDelaySeconds: 5

  tls:
    # A Secret with tls.crt and tls.key.
    secret: ""
  # Give tokenSecret, clientCaSecret or both; or else allowUnauthenticated.
  auth:
    # A Secret whose key `tokens` has one bearer token a line.
    tokenSecret: ""
    # A Secret whose key ca.crt has the authorities of the clients' certificates. Needs tls.secret.
    clientCaSecret: ""
    # Take tokens without TLS, as behind a service mesh.
    allowPlaintextTokens: false
    allowUnauthenticated: false

  # The server sizes itself from the limits. Kubernetes takes them as the requests too.
  resources:
    limits: {cpu: 4, memory: 8Gi}
  # Flags of `shardwright serve`: threads, maxMemory, maxCalls, maxQueue, maxCache and
  # maxMessage. Sizes are written as on the command line, such as 256MiB.
  capacity: {}
  # labels, annotations, nodeSelector, tolerations, affinity, topologySpreadConstraints and
  # priorityClassName. By default the replicas are spread over the nodes.
  pod: {}

  service:
    type: ClusterIP
    annotations: {}
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 10
    targetCpuPercent: 70
  disruptionBudget:
    enabled: true
    maxUnavailable: 1
  # Needs the Prometheus Operator, and networkPolicy.scrapers.
  serviceMonitor:
    enabled: false
    interval: 30s
    labels: {}

# Lists of NetworkPolicy peers. An empty list admits nobody.
networkPolicy:
  enabled: true
  # Who may call the server. Default: every pod of the release's namespace.
  clients:
    - podSelector: {}
  # Who may read the metrics.
  scrapers: []

# An Indexed Job: each pod runs `shardwright batch --shard INDEX/SHARDS`.
batch:
  enabled: false
  # Required: a PersistentVolumeClaim that all the pods can write to, mounted at mountPath.
  claim: ""
  mountPath: /data
  # The job file and the folder of results, relative to mountPath.
  jobs: jobs.jsonl
  out: plans
  shards: 4
  # Pods at once, and jobs at once in a pod. Default: all the shards, and one job for each core.
  parallelPods: null
  parallelJobs: null
  retriesPerShard: 3
  # With an address, the pods send their searches to that server.
  server:
    address: ""
    # Any of the three after it implies it.
    tls: false
    # A Secret with ca.crt. Default: the public authorities.
    caSecret: ""
    # A Secret with tls.crt and tls.key, for mutual TLS.
    certificateSecret: ""
    # The name in the server's certificate. Default: the host of the address.
    serverName: ""
    # A Secret with the key `tokens`, of which the first is sent.
    tokenSecret: ""
    allowPlaintextToken: false
  resources:
    limits: {cpu: 4, memory: 8Gi}
  # As server.pod.
  pod: {}
