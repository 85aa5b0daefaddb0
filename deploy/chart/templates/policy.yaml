{{- range $shard := include "outgate.shards" . | fromYamlArray }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .name }}
  namespace: {{ $.Release.Namespace }}
data:
  {{- range $name, $contents := $.Values.files }}
  {{ toJson $name }}: {{ toJson $contents }}
  {{- end }}
  {{- $pod := include "outgate.sandbox" (list $ $shard) | fromYaml }}
  {{- $_ := set $pod.metadata "namespace" $.Values.sandboxes.namespace }}
  sandbox-pod.json: {{ merge (dict "apiVersion" "v1" "kind" "Pod") $pod | toJson | toJson }}
  outgate.toml: |
    {{- trim $.Values.policy | nindent 4 }}

    [upstream.zones."gate.check.test".connect_to]
    "gate.check.test:80" = "127.0.0.9:80"

    [listen]
    {{- range $broker, $at := .brokers }}
    {{ $broker }} = "0.0.0.0:{{ $at.port }}"
    advertise.{{ $broker }} = "{{ $at.address }}"
    {{- end }}

    [api]
    listen = "0.0.0.0:8443"
    monitor = "0.0.0.0:9090"
    certificate = "/etc/outgate-keys/api.pem"
    key = "/etc/outgate-keys/api.key"
    operators = { operator = "/etc/outgate-keys/operator.token" }
    pod_template = "sandbox-pod.json"

    [trace]
    signing_key = "/etc/outgate-keys/trace.key"
    {{- trim $.Values.trace | nindent 4 }}
{{- end }}
