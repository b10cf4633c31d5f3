apiVersion: v2
name: sluicegate
description: Sluicegate as a gateway in front of model servers that are already running
type: application
version: 0.2.1
appVersion: 0.2.1
kubeVersion: ">=1.29.0-0"
