apiVersion: apps/v1
kind: Deployment
metadata:
  name: tgi
spec:
  template:
    spec:
      initContainers:
        - name: sluicegate
          env:
            - name: SLUICEGATE_BACKEND
              value: http://127.0.0.1:80
            # TGI does not serve its chat template, so the proxy reads it from the hub.
            - name: SLUICEGATE_TOKENIZER
              value: Qwen/Qwen3-0.6B
