# Stands for the Deployment that you already have. Nothing in it is about Sluicegate.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tgi
spec:
  selector:
    matchLabels: {app: tgi}
  template:
    metadata:
      labels: {app: tgi}
    spec:
      containers:
        # This image keeps its Python under /root, so it must run as root: Pod Security level baseline.
        - name: tgi
          image: ghcr.io/huggingface/text-generation-inference:3.3.7
          args: [--model-id, Qwen/Qwen3-0.6B, --port, "80"]
          ports:
            - containerPort: 80
          readinessProbe:
            httpGet: {path: /health, port: 80}
            timeoutSeconds: 5
          resources:
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [NET_BIND_SERVICE]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: models, mountPath: /data}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: models
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
