# URLs of the model servers. Name a headless Service, so that the proxy sees each replica.
backends: []

image:
  repository: sluicegate # where you pushed the image that you built
  tag: "" # the chart's appVersion if empty
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Any other settings, under their names in the config file, such as `tokenizer: Qwen/Qwen3-0.6B`.
settings: {}

# Each names an existing Secret, and an entry of it.
secrets:
  apiKey: {name: "", key: api-key} # what clients must send; commas separate several
  backendApiKey: {name: "", key: backend-api-key}
  hfToken: {name: "", key: hf-token} # for the tokenizer files of a gated model

listenAddress: 0.0.0.0 # "::" in an IPv6 cluster
service:
  type: ClusterIP
  port: 8000
  annotations: {}

shutdown:
  delaySeconds: 5 # for a pod to leave the Service's endpoints
  graceSeconds: 300 # the longest reply that survives a rollout

# docs/kubernetes.md has the measurements. A process uses one core at most, so there is no CPU limit.
resources:
  requests: {cpu: 500m, memory: 256Mi}
  limits: {memory: 1Gi}

replicaCount: 2 # without autoscaling
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  targetCpu: 600m

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

networkPolicy:
  enabled: false
  # Peers that may connect. Include Prometheus, which uses the clients' port.
  from:
    - podSelector: {}
  # Egress rules for the backends, and for the hub if it is used. DNS is always allowed.
  egress:
    - to:
        - podSelector: {}

# Installs no proxy, only the three things below. The PodMonitor then selects the namespace's sidecars.
monitoringOnly: false
podMonitor:
  enabled: false
  interval: 15s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
dashboards:
  enabled: false
  labels: {grafana_dashboard: "1"}

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
extraEnv: []
# For files that settings name: a tokenizer, a chat template, a CA.
extraVolumes: []
extraVolumeMounts: []
