apiVersion: 1
providers:
  - name: sluicegate
    type: file
    options:
      path: /etc/dashboards
