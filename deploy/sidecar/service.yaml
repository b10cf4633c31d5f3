# It selects only pods that have the sidecar. Repointing the backend's Service would break it mid-rollout.
apiVersion: v1
kind: Service
metadata:
  name: DEPLOYMENT-sluicegate
spec:
  selector:
    sluicegate/sidecar: DEPLOYMENT
  ports:
    - name: http
      port: 8000
      targetPort: 8800
