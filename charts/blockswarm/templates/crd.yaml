{{- /* A template, since Helm never upgrades what is in a chart's crds/ folder. */}}
{{- if .Values.crd.install }}
{{- $crd := .Files.Get "files/modelswarms.yaml" | fromYaml }}
{{- $_ := set $crd.metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
{{ toYaml $crd }}
{{- end }}
