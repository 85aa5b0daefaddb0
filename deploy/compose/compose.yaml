# One agent, whose only network has nothing on it but Outgate. See docs/host.md.
x-outgate: &outgate
  image: outgate:0.1.0
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  mem_limit: 1g
  pids_limit: 512
  sysctls: { net.ipv4.ip_unprivileged_port_start: 0 }

services:
  settings:
    <<: *outgate
    command: [env, --to, /run/outgate]
    network_mode: none
    volumes: ["./policy:/etc/outgate:ro", "state:/var/lib/outgate", "settings:/run/outgate"]

  outgate:
    <<: *outgate
    command: [up, --sandbox, "${SANDBOX:-agent}"]
    depends_on: { settings: { condition: service_completed_successfully } }
    stop_grace_period: 60s
    # The caps on the package broker's and the scanner's memory are derived from this.
    mem_limit: 4g
    networks:
      inside: { ipv4_address: 10.78.0.2 }
      outside: {}
    volumes: ["./policy:/etc/outgate:ro", "state:/var/lib/outgate"]

  # The gate's witness.
  canary:
    <<: *outgate
    command: [canary, --listen, 10.78.1.9]
    networks:
      outside: { ipv4_address: 10.78.1.9 }
    volumes: ["canary:/var/lib/outgate"]

  agent:
    image: ${AGENT_IMAGE:-agent:latest}
    entrypoint: [/run/outgate/outgate, check, --gate, --settings, /run/outgate, --]
    command: [sleep, infinity]
    depends_on: [outgate, canary]
    init: true
    cap_drop: [NET_RAW]
    security_opt: ["no-new-privileges:true"]
    dns: [10.78.0.2]
    networks: [inside]
    volumes: ["settings:/run/outgate:ro"]

networks:
  inside:
    internal: true
    # Otherwise the host has an address here, and the agent reaches whatever listens on it.
    driver_opts: { com.docker.network.bridge.inhibit_ipv4: "true" }
    ipam: { config: [{ subnet: 10.78.0.0/24, ip_range: 10.78.0.128/25 }] }
  outside:
    ipam: { config: [{ subnet: 10.78.1.0/24, ip_range: 10.78.1.128/25 }] }

volumes:
  state:
  settings:
  canary:
