# Adds the proxy to the one Deployment of the kustomization that uses it. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources:
  - service.yaml
  - drain.yaml

patches:
  - path: sidecar.yaml
    target: {kind: Deployment}

replacements:
  - source: {kind: Deployment, fieldPath: metadata.name}
    targets:
      - select: {kind: Deployment}
        fieldPaths: [spec.template.metadata.labels.sluicegate/sidecar]
      - select: {kind: Service, name: DEPLOYMENT-sluicegate}
        fieldPaths: [spec.selector.sluicegate/sidecar]
      - select: {kind: Service, name: DEPLOYMENT-sluicegate}
        fieldPaths: [metadata.name]
        options: {delimiter: "-", index: 0}
  # A patch would need the backend container's name, or would drop its postStart hook.
  - source: {kind: Hook, name: drain, fieldPath: preStop}
    targets:
      - select: {kind: Deployment}
        fieldPaths: [spec.template.spec.containers.0.lifecycle.preStop]
        options: {create: true}
