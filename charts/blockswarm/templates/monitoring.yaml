{{- if .Values.monitoring.podMonitor }}
{{- $_ := required "monitoring.podMonitor needs monitoring.namespace, or NetworkPolicies keep Prometheus out" .Values.monitoring.namespace }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "blockswarm.metadata" . | nindent 2 }}
    {{- range $name, $value := .Values.monitoring.labels }}
    {{ $name }}: {{ $value | quote }}
    {{- end }}
spec:
  namespaceSelector:
    any: {{ not .Values.rbac.namespaced }}
  selector:
    matchLabels: {app.kubernetes.io/name: blockswarm}
  podMetricsEndpoints:
    - port: metrics
      honorLabels: true # the operator names each swarm's own namespace
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_label_blockswarm_io_swarm], targetLabel: swarm}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "blockswarm.metadata" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  blockswarm.json: {{ .Files.Get "files/dashboard.yaml" | fromYaml | toJson | quote }}
{{- end }}
