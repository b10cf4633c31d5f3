# Stands for the Deployment that you already have. Nothing in it is about Sluicegate.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llamacpp
spec:
  selector:
    matchLabels: {app: llamacpp}
  template:
    metadata:
      labels: {app: llamacpp}
    spec:
      containers:
        - name: llamacpp
          image: ghcr.io/ggml-org/llama.cpp:server-b11960
          args: [-hf, "ggml-org/Qwen3-0.6B-GGUF:Q8_0", --port, "8080", --ctx-size, "8192"]
          env:
            - {name: LLAMA_CACHE, value: /models}
          ports:
            - containerPort: 8080
          readinessProbe:
            httpGet: {path: /health, port: 8080}
          resources:
            requests: {cpu: "2", memory: 2Gi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: models, mountPath: /models}
      volumes:
        - name: models
          emptyDir: {}
