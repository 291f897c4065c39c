image:
  # Built from deploy/Dockerfile and pushed to your registry.
  repository: taod
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# More than one needs a database.
replicas: 1

database:
  # A Secret whose key `url` is a postgres:// URL. Without it, SQLite on the state volume.
  existingSecret: ""

adminKey:
  # A Secret whose key `key` is the admin's key. Without it, the chart makes one.
  existingSecret: ""

secretKey:
  # A Secret whose key `key`, of at least 32 characters, encrypts workspaces' credentials. Without it, the chart
  # makes one; give your own if you render the chart with `helm template`, which makes a new one each time.
  existingSecret: ""

# Datasets, results and logs. The server and every job mount it, so with several nodes it must be ReadWriteMany.
data:
  existingClaim: ""
  storageClass: ""
  accessMode: ReadWriteMany
  size: 500Gi

# The SQLite file, unused with a database. It must be a block volume, or NFS with locks.
state:
  existingClaim: ""
  storageClass: ""
  size: 5Gi

# Settings of the pool `k8s`, named as in docs/kubernetes.md. The chart sets namespace and claim.
pool:
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

# Any other settings of the configuration file, such as lease_seconds.
config: {}

rbac:
  create: true
  # A ClusterRole to list nodes, so that a job too large for them is refused. Or set pool.max_gpus_per_node.
  readNodes: false

service:
  type: ClusterIP
  port: 8470

ingress:
  enabled: false
  className: nginx
  host: taod.example.com
  tlsSecret: ""
  # Uploads of any size go straight through, and so do log streams, however long they are silent.
  annotations:
    nginx.ingress.kubernetes.io/proxy-body-size: "0"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "604800"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "604800"

# Jobs run as this user and group too.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

resources:
  requests: {cpu: 100m, memory: 128Mi}

# For the server's own pods.
env: []
nodeSelector: {}
tolerations: []
affinity: {}
