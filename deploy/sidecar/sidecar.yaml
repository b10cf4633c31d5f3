apiVersion: apps/v1
kind: Deployment
metadata:
  name: DEPLOYMENT
spec:
  template:
    metadata:
      labels:
        sluicegate/sidecar: DEPLOYMENT
    spec:
      terminationGracePeriodSeconds: 300 # the longest reply that survives a rollout
      initContainers:
        - name: sluicegate
          image: sluicegate:0.2.1
          restartPolicy: Always
          # Not 8000, which is vLLM's. A flag, since a Service named sluicegate injects SLUICEGATE_PORT.
          args: [serve, --host=0.0.0.0, --port=8800]
          ports:
            - {name: sluicegate, containerPort: 8800}
          env:
            - name: SLUICEGATE_BACKEND
              value: http://127.0.0.1:8080
            - name: SLUICEGATE_API_KEY_FILE
              value: /etc/sluicegate-keys/api-key
            # A variable will do, since the backend too reads its key only when the pod starts.
            - name: SLUICEGATE_BACKEND_API_KEY
              valueFrom:
                secretKeyRef: {name: sluicegate, key: backend-api-key, optional: true}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: sluicegate, key: hf-token, optional: true}
          # The backend starts only once this passes, so /health here would deadlock the pod.
          startupProbe:
            httpGet: {path: /livez, port: 8800}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /livez, port: 8800}
            timeoutSeconds: 5
            failureThreshold: 6
          # No readiness probe: it would count for the whole pod, in the backend's own Service too.
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi} # SLUICEGATE_MAX_MEMORY_BYTES should be 3/4 of it, as it is by default
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: sluicegate-tmp, mountPath: /tmp}
            - {name: sluicegate-keys, mountPath: /etc/sluicegate-keys, readOnly: true}
      volumes:
        - name: sluicegate-tmp
          emptyDir: {sizeLimit: 1Gi} # for tokenizer files and captures
        # Not optional, so that without the keys the pod waits, and does not let everyone in.
        - name: sluicegate-keys
          secret:
            secretName: sluicegate
            items: [{key: api-key, path: api-key}]
