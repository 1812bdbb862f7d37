# The operator turns healthy only once it has listed ModelSwarms, so this covers the CRD and RBAC too.
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "blockswarm.name" . }}-test
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- include "blockswarm.pod" . | nindent 2 }}
  containers:
    - name: test
      {{- include "blockswarm.container" . | nindent 6 }}
      command: [python, -c]
      args:
        - import urllib.request; urllib.request.urlopen("http://{{ include "blockswarm.name" . }}:8080/healthz", timeout=30)
