# docs/operations/kubernetes.md describes the chart.

image:
  repository: r-server
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # The names of Secrets with registry credentials.
  pullSecrets: []

clusterDomain: cluster.local
# IPv4 or IPv6: the address family of both Services. Empty means the cluster's primary family.
ipFamily: ""
# "::" accepts both families. Use 0.0.0.0 if the hosts boot with ipv6.disable=1.
listenAddress: "::"

fleet:
  replicas: 3
  # A Secret with the entries `keys` and `fleet-secret`. If this is empty, the chart uses the Secret
  # r-server, and generates it if it does not exist.
  existingSecret: ""
  # The text of config.toml. Tenant settings apply with no restart.
  config: ""
  # The time from a pod's start until it can be ready, in which clients learn its address. Rollouts
  # and drains wait for it.
  readinessDelaySeconds: 90
  workers: 2
  # There is no CPU limit, because throttling stalls a node.
  resources:
    requests: { cpu: "1", memory: 1Gi }
    limits: { memory: 1Gi }
  # Kubernetes rejects changes to these after the installation.
  storage:
    # 1 GiB for the operation log, and the rest for two snapshots.
    size: 2Gi
    # Empty means the cluster's default.
    className: ""
  extraArgs: []
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

gateway:
  enabled: true
  replicas: 2
  # A Secret with the entries `key` and `tokens`, and for the PodMonitor `token`. If this is empty,
  # the chart uses the Secret r-gateway, and generates it if it does not exist.
  existingSecret: ""
  # The text of the rules file for forward auth. Changes apply with no restart.
  rules: ""
  # Envoy's gRPC rate limit service.
  rateLimitService:
    enabled: false
    # The text of each config file, by file name. Changes apply with no restart.
    config: {}
    # A ConfigMap of config files, in place of `config`.
    existingConfigMap: ""
    # A Secret with `tls.crt`, `tls.key` and the clients' `ca.crt`, for mutual TLS. If this is empty,
    # Envoy must send a token. To accept only one client name, add --rls-tls-client-name to extraArgs.
    tlsSecret: ""
  # Sends the fleet the names of the most refused and busiest buckets, for `r-ctl top`.
  reportKeys: false
  workers: 1
  resources:
    requests: { cpu: 250m, memory: 256Mi }
    limits: { memory: 256Mi }
  extraArgs: []
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

# Each list has the syntax of `from` in a NetworkPolicy. An empty list admits no one.
networkPolicy:
  enabled: true
  # Who may send requests to the fleet. They also need an API key.
  fleetClients:
    - namespaceSelector: {}
  # Who may call the gateway. They also need a token or a certificate.
  gatewayClients:
    - namespaceSelector: {}
  # Who may read metrics. The fleet's HTTP port has no authentication.
  monitors:
    - namespaceSelector: {}
      podSelector:
        matchLabels:
          app.kubernetes.io/name: prometheus

# PodMonitors and a PrometheusRule, which need the Prometheus Operator.
monitoring:
  enabled: false
  # The labels by which your Prometheus selects them.
  labels: {}
  # The alerts need at least two scrapes a minute.
  interval: 15s
