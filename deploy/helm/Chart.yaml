apiVersion: v2
name: sluicegate
description: Sluicegate as a gateway in front of model servers that are already running
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
