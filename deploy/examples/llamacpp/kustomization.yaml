apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - deployment.yaml
components:
  - ../../sidecar
images:
  - name: sluicegate
    newName: sluicegate # where you pushed the image
