# The backend's preStop hook. A sidecar gets SIGTERM only after the backend has exited, too late to drain.
apiVersion: sluicegate/v1
kind: Hook
metadata:
  name: drain
  annotations:
    config.kubernetes.io/local-config: "true" # never sent to the cluster
preStop:
  exec:
    # Requests keep arriving until the pod has left the Service's endpoints, hence the sleep.
    command: [sh, -c, "sleep 5; curl --silent --show-error --noproxy '*' http://127.0.0.1:8800/idle"]
