image: outgate:0.1.0
imagePullSecrets: []

# They share nothing. Each sandbox is opened on one, and its pod reaches only that one.
shards: 2

# A pod names its resolver by address, so the Services have fixed ones: four for each shard, counted from here.
# They must be free, and in the cluster's range for Services.
firstServiceAddress: 10.96.0.100
clusterDomain: cluster.local

# Without [listen], [api] and [trace], which the chart writes. Every profile that a pod starts in needs the gate's rule.
policy: |
  version = 1

  [upload]

  [[fetch.allow]]
  host = "gate.check.test"
  ports = [80]
  methods = ["GET"]
  paths = ["/gate/**"]
  max_bytes_out = "64KiB"

# More keys of [trace], such as: retention = "90d"
trace: ""

# Names and contents of the files that the policy names, such as lockfiles. With the policy, up to 1 MiB.
files: {}

# A Secret of your own, whose files are in /etc/outgate-credentials.
credentialsSecret: ""

# For a release to a bucket with no stored keys. With an audience, such as sts.amazonaws.com, the shards have a
# token of this service account, which you create, in /etc/outgate-identity/token.
webIdentity:
  serviceAccount: default
  audience: ""

# A Secret with trace.key, api.pem, api.key, api-ca.pem and operator.token. Without one, the chart makes them.
keysSecret: ""

# The default caps on packages, artifacts and memory are derived from these two.
storage:
  size: 50Gi
  className: ""

resources:
  requests: { cpu: 250m, memory: 256Mi }
  limits: { cpu: "4", memory: 4Gi }

# Who may reach the API and the metrics, as the `from` of a NetworkPolicy. By default, the pods of the chart's namespace.
operators:
  - podSelector: {}

sandboxes:
  namespace: sandboxes
  createNamespace: true
  # Of the namespace that is created. An agent that must be root needs `baseline`.
  podSecurity: restricted
  runtimeClassName: ""
  # The agent's user and resources, in the pods of `outgate sandbox pod`.
  runAsUser: 1000
  resources:
    requests: { cpu: 100m, memory: 256Mi }
    limits: { cpu: "2", memory: 4Gi }
  # How long a pod that is deleted keeps its network, to hand back results.
  grace: 3s
  # Whether an agent may start although it can reach its node, and so the kubelet and whatever else listens there.
  mayReachNode: false
