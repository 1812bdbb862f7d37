{{- define "blockswarm.name" -}}
{{ .Release.Name | trunc 54 | trimSuffix "-" }}-operator
{{- end }}

{{- define "blockswarm.selector" -}}
app.kubernetes.io/name: blockswarm
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: operator
{{- end }}

{{- define "blockswarm.metadata" -}}
name: {{ include "blockswarm.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "blockswarm.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "blockswarm.operatorImage" -}}
{{ .Values.operator.image.repository }}:{{ .Values.operator.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* Not empty when the operator may read nodes. */}}
{{- define "blockswarm.readsNodes" -}}
{{ if or (not .Values.rbac.namespaced) .Values.rbac.readNodes }}true{{ end }}
{{- end }}

{{/* What the operator's pod and the test's pod share. */}}
{{- define "blockswarm.pod" -}}
{{- with pick .Values.operator "imagePullSecrets" "nodeSelector" "tolerations" "volumes" }}
{{- toYaml . }}
{{- end }}
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "blockswarm.container" -}}
image: {{ include "blockswarm.operatorImage" . | quote }}
imagePullPolicy: {{ .Values.operator.image.pullPolicy }}
{{ pick .Values.operator "resources" "volumeMounts" | toYaml }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
