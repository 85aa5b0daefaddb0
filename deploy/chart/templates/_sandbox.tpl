{{/* The metadata and spec of a sandbox's pod. It takes a list of the chart's root and the shard. */}}
{{- define "outgate.sandbox" -}}
{{- $root := first . }}
{{- $shard := last . }}
{{- $lease := printf "lease, \"--broker=%s:80\", --keep=/var/lib/outgate/secret" $shard.brokers.upload.address -}}
metadata:
  generateName: sandbox-
  labels: { outgate/shard: {{ $shard.name }} }
  annotations: { outgate/claim: "", kubectl.kubernetes.io/default-container: agent }
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  enableServiceLinks: false
  imagePullSecrets: {{ toJson $root.Values.imagePullSecrets }}
  {{- with $root.Values.sandboxes.runtimeClassName }}
  runtimeClassName: {{ quote . }}
  {{- end }}
  dnsPolicy: None
  dnsConfig: { nameservers: [{{ $shard.brokers.dns.address }}] }
  securityContext:
    runAsNonRoot: {{ ne (int $root.Values.sandboxes.runAsUser) 0 }}
    seccompProfile: { type: RuntimeDefault }
  initContainers:
    {{- range list "claim" "lease" }}
    - name: {{ . }}
      image: {{ quote $root.Values.image }}
      {{- if eq . "claim" }}
      args: [{{ $lease }}, --to=/run/outgate]
      {{- else }}
      args: [{{ $lease }}]
      restartPolicy: Always
      # A sidecar gets SIGTERM only once the agent has gone, but this runs as soon as the pod is deleted.
      lifecycle: { preStop: { exec: { command: [outgate, {{ $lease }}, --release-after={{ $root.Values.sandboxes.grace }}] } } }
      {{- end }}
      env: [{ name: OUTGATE_CLAIM, valueFrom: { fieldRef: { fieldPath: "metadata.annotations['outgate/claim']" } } }]
      securityContext: {{- include "outgate.confined" $root | nindent 8 }}
      resources: {{ include "outgate.small" $root }}
      volumeMounts:
        - { name: lease, mountPath: /var/lib/outgate }
        - { name: settings, mountPath: /run/outgate }
    {{- end }}
  containers:
    - name: agent
      # With the tag `latest`, the API server would fix imagePullPolicy at Always for every copy.
      image: agent:placeholder
      {{- if $root.Values.sandboxes.mayReachNode }}
      command: [/run/outgate/outgate, check, --gate, --settings, /run/outgate, --]
      {{- else }}
      command: [/run/outgate/outgate, check, --gate, --node=$(OUTGATE_NODE), --settings, /run/outgate, --]
      env: [{ name: OUTGATE_NODE, valueFrom: { fieldRef: { fieldPath: status.hostIP } } }]
      {{- end }}
      args: [sleep, infinity]
      securityContext:
        runAsUser: {{ int $root.Values.sandboxes.runAsUser }}
        allowPrivilegeEscalation: false
        capabilities: { drop: [ALL] }
      resources: {{ toJson $root.Values.sandboxes.resources }}
      volumeMounts: [{ name: settings, mountPath: /run/outgate, readOnly: true }]
  volumes:
    - { name: lease, emptyDir: { medium: Memory, sizeLimit: 1Mi } }
    - { name: settings, emptyDir: { sizeLimit: 512Mi } }
{{- end }}
