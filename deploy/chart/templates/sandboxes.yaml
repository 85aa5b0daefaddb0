{{- if .Values.sandboxes.createNamespace }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ .Values.sandboxes.namespace }}
  labels: { pod-security.kubernetes.io/enforce: {{ .Values.sandboxes.podSecurity }} }
{{- end }}
{{- range $shard := include "outgate.shards" . | fromYamlArray }}
---
# What `outgate sandbox pod` fills in. A harness can copy it, and set the claim and the agent's image and arguments.
apiVersion: v1
kind: PodTemplate
metadata:
  name: {{ .name }}
  namespace: {{ $.Values.sandboxes.namespace }}
template: {{- include "outgate.sandbox" (list $ $shard) | nindent 2 }}
{{- end }}
