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
          image: sluicegate:0.1.0
          restartPolicy: Always
          # Not 8000, which is vLLM's. A flag, since a Service named sluicegate injects SLUICEGATE_PORT.
          args: [serve, --host=0.0.0.0, --port=8800]
          ports:
            - {name: sluicegate, containerPort: 8800}
          env:
            - name: SLUICEGATE_BACKEND
              value: http://127.0.0.1:8080
            - name: SLUICEGATE_API_KEY
              valueFrom:
                secretKeyRef: {name: sluicegate, key: api-key, optional: true}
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
          readinessProbe:
            httpGet: {path: /health, port: 8800}
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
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
      volumes:
        - name: sluicegate-tmp
          emptyDir: {sizeLimit: 256Mi}
