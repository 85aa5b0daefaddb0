{{- range $shard := include "outgate.shards" . | fromYamlArray }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .name }}
  namespace: {{ $.Release.Namespace }}
spec:
  replicas: 1
  # So that a pod that can't start doesn't hold up its own replacement.
  podManagementPolicy: Parallel
  serviceName: {{ $.Release.Name }}-api
  selector: { matchLabels: { outgate/shard: {{ .name }} } }
  template:
    metadata:
      labels:
        app.kubernetes.io/name: outgate
        app.kubernetes.io/instance: {{ $.Release.Name }}
        outgate/shard: {{ .name }}
      annotations:
        kubectl.kubernetes.io/default-container: outgate
        outgate/settings: {{ pick $.Values "policy" "trace" "files" "firstServiceAddress" "sandboxes" | toJson | sha256sum | quote }}
    spec:
      serviceAccountName: {{ quote $.Values.webIdentity.serviceAccount }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      imagePullSecrets: {{ toJson $.Values.imagePullSecrets }}
      securityContext:
        runAsNonRoot: true
        fsGroup: 61500
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
        sysctls: [{ name: net.ipv4.ip_unprivileged_port_start, value: "0" }]
      containers:
        - name: outgate
          image: {{ quote $.Values.image }}
          args: [up]
          # The default caps of the package store and the quarantine are derived from this.
          env: [{ name: OUTGATE_VOLUME_SIZE, value: {{ quote $.Values.storage.size }} }]
          securityContext: {{- include "outgate.confined" $ | nindent 12 }}
          resources: {{ toJson $.Values.resources }}
          startupProbe: { httpGet: { path: /healthz, port: 9090 }, initialDelaySeconds: 2, periodSeconds: 1, failureThreshold: 600 }
          readinessProbe: { httpGet: { path: /readyz, port: 9090 }, timeoutSeconds: 5 }
          livenessProbe: { httpGet: { path: /healthz, port: 9090 }, timeoutSeconds: 10 }
          volumeMounts:
            - { name: policy, mountPath: /etc/outgate, readOnly: true }
            - { name: keys, mountPath: /etc/outgate-keys, readOnly: true }
            - { name: state, mountPath: /var/lib/outgate }
            {{- if $.Values.webIdentity.audience }}
            - { name: identity, mountPath: /etc/outgate-identity, readOnly: true }
            {{- end }}
            {{- if $.Values.credentialsSecret }}
            - { name: credentials, mountPath: /etc/outgate-credentials, readOnly: true }
            {{- end }}
        # The gate's witness. Only the sandboxes' own NetworkPolicy keeps them from it.
        - name: canary
          image: {{ quote $.Values.image }}
          args: [canary, --listen, $(POD_IPS), --inner, 127.0.0.9, --ports, "80,443,53,15091"]
          env: [{ name: POD_IPS, valueFrom: { fieldRef: { fieldPath: status.podIPs } } }]
          securityContext: {{- include "outgate.confined" $ | nindent 12 }}
          resources: {{ include "outgate.small" $ }}
          volumeMounts: [{ name: canary, mountPath: /var/lib/outgate }]
      volumes:
        - { name: policy, configMap: { name: {{ .name }} } }
        - { name: canary, emptyDir: { sizeLimit: 512Mi } }
        - name: keys
          projected:
            defaultMode: 0440
            sources:
              - secret: { name: {{ $.Values.keysSecret | default (printf "%s-keys" $.Release.Name) }} }
              - configMap: { name: {{ $.Release.Name }}-shards }
        {{- with $.Values.webIdentity.audience }}
        - { name: identity, projected: { sources: [{ serviceAccountToken: { audience: {{ quote . }}, path: token } }] } }
        {{- end }}
        {{- with $.Values.credentialsSecret }}
        - { name: credentials, secret: { secretName: {{ quote . }}, defaultMode: 0440 } }
        {{- end }}
  volumeClaimTemplates:
    - metadata: { name: state }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: {{ $.Values.storage.size }} } }
        {{- with $.Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
{{- end }}
