# An agent with Outgate as sidecars. docs/sidecars.md says what this needs and where it holds.
# `outgate sidecars` adds the same containers and volumes to a manifest of your own.
apiVersion: v1
kind: Pod
metadata:
  generateName: agent-
  labels: { outgate/sidecars: "true" }
  annotations: { kubectl.kubernetes.io/default-container: agent }
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  enableServiceLinks: false
  terminationGracePeriodSeconds: 60
  securityContext:
    fsGroup: 61500
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: { type: RuntimeDefault }
    sysctls: [{ name: net.ipv4.ip_unprivileged_port_start, value: "0" }]

  initContainers:
    - name: fence
      image: outgate-fence:0.1.0
      securityContext:
        runAsNonRoot: false
        runAsUser: 0
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: { drop: [ALL], add: [NET_ADMIN] }
      resources: &small { requests: { cpu: 10m, memory: 16Mi }, limits: { cpu: "1", memory: 128Mi } }

    # It makes the state folder, and gives the agent its settings and the gate.
    - name: settings
      image: outgate:0.1.0
      args: [env, --to, /run/outgate]
      env: &pod [&name { name: POD, valueFrom: { fieldRef: { fieldPath: metadata.name } } }]
      securityContext: &confined
        runAsUser: 61500
        runAsGroup: 61500
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: { drop: [ALL] }
      resources: *small
      volumeMounts:
        - &policy { name: outgate-policy, mountPath: /etc/outgate, readOnly: true }
        - &state { name: outgate-evidence, mountPath: /var/lib/outgate, subPathExpr: $(POD) }
        - &instances { name: outgate-instances, mountPath: /var/lib/outgate/instances }
        - { name: outgate-settings, mountPath: /run/outgate }

    # The gate's witness. It is on the pod's own address, which the fence treats like any other.
    - name: canary
      image: outgate:0.1.0
      restartPolicy: Always
      args: [canary, --listen, $(POD_IPS), --inner, 127.0.0.9, --ports, "80,443,53,15091"]
      env: [{ name: POD_IPS, valueFrom: { fieldRef: { fieldPath: status.podIPs } } }]
      securityContext: { <<: *confined, runAsUser: 61505 }
      resources: *small
      volumeMounts: [{ name: outgate-canary, mountPath: /var/lib/outgate }]

    - name: dns-resolver
      image: outgate:0.1.0
      restartPolicy: Always
      args: [serve, dns-resolver]
      env: *pod
      securityContext: { <<: *confined, runAsUser: 61501 }
      resources: { requests: { cpu: 10m, memory: 16Mi }, limits: { cpu: "1", memory: 128Mi } }
      volumeMounts:
        - *instances
        - { name: outgate-evidence, mountPath: /var/lib/outgate/trace/dns-resolver, subPathExpr: $(POD)/trace/dns-resolver }

    - name: pkg-broker
      image: outgate:0.1.0
      restartPolicy: Always
      args: [serve, pkg-broker]
      # The store's cap is derived from this, which is the sizeLimit of its volume.
      env: [*name, { name: OUTGATE_VOLUME_SIZE, value: 25Gi }]
      securityContext: { <<: *confined, runAsUser: 61502 }
      resources: { requests: { cpu: 10m, memory: 16Mi }, limits: { cpu: "1", memory: 4Gi } }
      volumeMounts:
        - *instances
        - { name: outgate-evidence, mountPath: /var/lib/outgate/trace/pkg-broker, subPathExpr: $(POD)/trace/pkg-broker }
        - &store { name: outgate-store, mountPath: /var/lib/outgate/store }

    - name: fetch-broker
      image: outgate:0.1.0
      restartPolicy: Always
      args: [serve, fetch-broker]
      env: *pod
      securityContext: { <<: *confined, runAsUser: 61503 }
      resources: { requests: { cpu: 10m, memory: 16Mi }, limits: { cpu: "1", memory: 512Mi } }
      volumeMounts:
        - *instances
        - { name: outgate-evidence, mountPath: /var/lib/outgate/trace/fetch-broker, subPathExpr: $(POD)/trace/fetch-broker }

    - name: upload-broker
      image: outgate:0.1.0
      restartPolicy: Always
      args: [serve, upload-broker]
      env: *pod
      securityContext: { <<: *confined, runAsUser: 61504 }
      resources: { requests: { cpu: 10m, memory: 16Mi }, limits: { cpu: "1", memory: 256Mi } }
      volumeMounts:
        - *instances
        - { name: outgate-evidence, mountPath: /var/lib/outgate/trace/upload-broker, subPathExpr: $(POD)/trace/upload-broker }
        - { name: outgate-evidence, mountPath: /var/lib/outgate/artifacts, subPathExpr: $(POD)/artifacts }

    # Last, so that it is the first to be stopped, and seals the trace while the brokers still answer.
    - name: control
      image: outgate:0.1.0
      restartPolicy: Always
      args: [serve, control, --sandbox, $(POD)]
      env: *pod
      securityContext: *confined
      resources: { requests: { cpu: 10m, memory: 32Mi }, limits: { cpu: "1", memory: 4Gi } }
      lifecycle:
        # The next container waits for this, and so does the probe.
        postStart: { exec: { command: [outgate, ready, --wait=2m] } }
        # Sidecars get SIGTERM only once the agent has gone, but this runs as soon as the pod is deleted.
        # It would also run after a failed liveness probe, so there is none: `control` exits if it hangs.
        preStop: { exec: { command: [outgate, sandbox, close, last, --note=its pod has ended, --after=3s] } }
      readinessProbe: { httpGet: { path: /readyz, port: 15090 }, timeoutSeconds: 5 }
      volumeMounts:
        - *policy
        - *state
        - *instances
        - *store
        - { name: outgate-keys, mountPath: /etc/outgate-keys, readOnly: true }

  containers:
    - name: agent
      image: agent:latest
      command: [/run/outgate/outgate, check, --gate, --unprivileged, --node=$(OUTGATE_NODE), --settings, /run/outgate, --]
      args: [sleep, infinity]
      env: [{ name: OUTGATE_NODE, valueFrom: { fieldRef: { fieldPath: status.hostIP } } }]
      securityContext:
        runAsUser: 1000
        runAsGroup: 1000
        allowPrivilegeEscalation: false
        capabilities: { drop: [ALL] }
      resources: { requests: { cpu: 100m, memory: 256Mi }, limits: { cpu: "2", memory: 4Gi } }
      volumeMounts:
        - { name: outgate-settings, mountPath: /run/outgate, readOnly: true }
        # The brokers keep the cluster's resolver.
        - { name: outgate-settings, mountPath: /etc/resolv.conf, subPath: resolv.conf, readOnly: true }

  volumes:
    - { name: outgate-policy, configMap: { name: outgate-policy } }
    - { name: outgate-keys, secret: { secretName: outgate-keys, defaultMode: 0440 } }
    - { name: outgate-evidence, persistentVolumeClaim: { claimName: outgate-evidence } }
    - { name: outgate-store, emptyDir: { sizeLimit: 25Gi } }
    - { name: outgate-instances, emptyDir: { medium: Memory, sizeLimit: 1Mi } }
    - { name: outgate-settings, emptyDir: { sizeLimit: 512Mi } }
    - { name: outgate-canary, emptyDir: { sizeLimit: 512Mi } }
