# docs/kubernetes.md has the steps, and examples/ has values to start from.

# RayService, or RayCluster for a cluster to `serve deploy` to.
kind: RayService

image:
  repository: beamsplit
  tag: latest
  # Names of secrets.
  pullSecrets: []

# Beamsplit's settings, as docs/configuration.md describes them. They are laid over those of
# serve_config.yaml, and `models` replaces its three. To use a Serve config of your own instead,
# pass it as values: `-f serve_config.yaml`.
args: {}

# Changes to a deployment's autoscaling_config, by its name. A model has 1 to 4 replicas by default.
#   scaling: {text: {min_replicas: 0, max_replicas: 8}}
scaling: {}

keys:
  # The secret with api_keys and auth_token, and perhaps hf_token, store_password and redis_password.
  secretName: beamsplit
  # Mount api_keys as a file, so that a key can be added or removed with no restart.
  asFile: false

teams:
  # A secret that holds teams.yaml.
  secretName: ""

# For every Ray pod, as in a container's spec. Put credentials for S3 or GCS here.
env: []
envFrom: []
serviceAccountName: ""

head:
  cpus: 2
  memoryGi: 8
  nodeSelector: {}
  tolerations: []

# Pods for the ingress, the media tier and models that need no GPU. They grow to fit a replica.
cpu:
  cpus: 8
  memoryGi: 24
  minPods: 2
  nodeSelector: {}
  tolerations: []

# There is a group of pods for each size and type of GPU that the models need.
gpu:
  cpusPerGpu: 6
  memoryGiPerGpu: 26
  nodeSelector: {}
  # Selects the machines that have each `accelerator_type` that a model names.
  #   accelerators: {H100: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}}
  accelerators: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # More limits for a pod whose model spans nodes, such as {rdma/ib: 1}.
  networkDevices: {}

# Weights and compiled kernels, shared by every pod. The class must support ReadWriteMany.
modelCache:
  # Without it, each pod downloads and compiles for itself.
  enabled: true
  size: 200Gi
  storageClassName: ""
  existingClaim: ""

# The head's volume for the store. Without it, what is stored there ends with the head's pod.
store:
  enabled: true
  size: 64Gi
  storageClassName: ""
  existingClaim: ""

# A Redis for the store's records. Its password is store_password in the secret.
redis:
  enabled: false
  image: redis:7.4
  size: 16Gi
  storageClassName: ""
  # Rewriting its file can take as much memory again as the records do.
  memoryGi: 8
  # It writes each record to its volume before it answers.
  args: [--maxmemory, 4gb, --maxmemory-policy, volatile-lru, --appendonly, "yes", --appendfsync, always, --save, ""]

# Keeps Ray's state in Redis, so that workers keep serving while the head restarts.
faultTolerance:
  enabled: false
  # HOST:PORT of your own Redis, whose password is redis_password in the secret. With none, the
  # chart starts the Redis above.
  redisAddress: ""

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecretName: ""
  annotations: {}

httpRoute:
  enabled: false
  # The gateways to attach to, such as [{name: public, namespace: gateways}].
  parentRefs: []
  hostnames: []

# Closes Ray's ports, on which anyone with the token can run code. Each list holds peers, as in a
# NetworkPolicy's `from`.
networkPolicy:
  enabled: true
  # Who may reach the API. With none listed, anyone may.
  clients: []
  # Who may reach Ray's dashboard.
  operators:
    - namespaceSelector: {}
      podSelector:
        matchLabels: {app.kubernetes.io/component: kuberay-operator}
  # Who may reach the metrics, if podMonitor is on.
  scrapers:
    - namespaceSelector: {}
      podSelector:
        matchLabels: {app.kubernetes.io/name: prometheus}

# For the Prometheus Operator. Give each the labels that your Prometheus selects.
podMonitor:
  enabled: false
  labels: {}
alerts:
  enabled: false
  labels: {}

# A ConfigMap for Grafana's sidecar.
dashboards:
  enabled: false
  labels: {}
