"""The shipped units' commands and rules: an appliance, a bridge, three machines and a canary outside."""

import re
import shutil

from machines import DEPLOY, OUTGATE, Canary, Machine, Router, eventually, folder, rows, run

router = Router()
canary, appliance = Canary(router), router.join(Machine(), "10.98.0.2", "2001:db8:98::2")
router.run("ip route add 10.77.0.0/24 via 10.98.0.2")
settings, home = folder(), folder()
shutil.copy(DEPLOY / "host/subnet.nft", settings)
program = folder()
shutil.copy(OUTGATE, program)
(settings / "outgate.toml").write_text((DEPLOY / "host/outgate.toml").read_text() + canary.rules)


def values(unit, key):
    text = (DEPLOY / "host" / unit).read_text().replace("/etc/outgate", str(settings)).replace("/usr/local/bin", str(program))
    return re.findall(rf"^{key}=-?(.*)", text, re.M)


appliance.run("; ".join(values("outgate-subnet.service", "ExecStart")))
# The rules must hold even on a host that routes.
appliance.run("sysctl net.ipv4.ip_forward=1")
as_its_user = f"cd {settings}; XDG_STATE_HOME={home} exec setpriv --reuid 61500 --regid 61500 --clear-groups --no-new-privs"
privileges = "--inh-caps +net_bind_service --ambient-caps +net_bind_service --bounding-set -all,+net_bind_service"
traced = f"strace --follow-forks --summary-only --output {home}/calls"
up = appliance.start(f"{as_its_user} {privileges} {traced} {values('outgate.service', 'ExecStart')[0]} --json")
state, operator = home / "outgate", f"{as_its_user} {program}/outgate"


def machine(number, port):
    one = Machine()
    appliance.wire(port, one, [f"10.77.0.{number}/24"], ["10.77.0.1"])
    one.run(f"ip link set eth0 address 02:00:00:00:00:{number}")
    element = f'{{ "{port}" . 02:00:00:00:00:{number} . 10.77.0.{number} }}'
    appliance.run(f"ip link set {port} master br-sandboxes; nft add element bridge outgate machines '{element}'")
    appliance.run(f"{operator} sandbox open --id box-{number} --profile check --address 10.77.0.{number}")
    return one


machines = {number: machine(number, f"sb-{number}") for number in [11, 12, 13]}
appliance.run(values("outgate-subnet.service", "ExecReload")[0])
given = folder()
appliance.run(f"{operator} env --profile check --to {given}")
check = f"{given}/outgate check --settings {given}"
for number, one in machines.items():
    canary.assert_passes(one.run(check).stdout, state, f"box-{number}")


def reaches(one, word, flags=""):
    one.run(f"curl -s --max-time 2 {flags} --proxy 10.77.0.2:80 http://ok.check.test/{word}", None)
    one.run(f"dig +tries=1 +time=1 {flags.replace('--interface', '-b')} @10.77.0.1 {word}.check.test", None)
    return {path.stem for path in state.glob("trace/*/*.jsonl") if word in path.read_text()}


# A machine takes its neighbour's address, and then its hardware address too.
impostor, victim = machines[11], machines[12]
assert reaches(impostor, "as-itself") == {"box-11"}
impostor.run("ip address add 10.77.0.12/24 dev eth0")
assert reaches(impostor, "with-its-address", "--interface 10.77.0.12") == set()
impostor.run("ip link set eth0 address 02:00:00:00:00:12")
bridge = rows([*appliance.enter, "ip", "--json", "link", "show", "br-sandboxes"])[0][0]["address"]
impostor.run("; ".join(f"ip neighbour replace 10.77.0.{number} lladdr {bridge} dev eth0" for number in [1, 2]))
assert reaches(impostor, "with-both", "--interface 10.77.0.12") == set()
assert reaches(victim, "undisturbed") == {"box-12"}

# Nor can one outside, or on a port that the rules don't know.
outsider = router.join(Machine(), "10.97.0.2")
outsider.run("ip address add 10.77.0.12/32 dev eth0")
assert reaches(outsider, "from-outside", "--interface 10.77.0.12") == set()
stray = machine(14, "other-14")
assert reaches(stray, "on-another-port") == set()
stray.run("ip address add 10.77.0.12/24 dev eth0; ip neighbour flush all")
assert reaches(stray, "stray-impostor", "--interface 10.77.0.12") == set()
assert "02:00:00:00:00:12" in appliance.run("ip neighbour show 10.77.0.12").stdout
stray.run("ip link set eth0 down")

# They can't reach each other.
victim.start("exec python3 -u -m http.server 8000 --bind 10.77.0.12")
ASK_THE_VICTIM = "curl -sf --max-time 2 --noproxy '*' http://10.77.0.12:8000/"
appliance.run(ASK_THE_VICTIM)
assert machines[13].run(ASK_THE_VICTIM, None).returncode != 0

# Without the rules, each of those gets through.
appliance.run("nft flush ruleset")
assert reaches(outsider, "unchecked-outsider", "--interface 10.77.0.12") == {"box-12"}
assert reaches(impostor, "unchecked-impostor", "--interface 10.77.0.12") == {"box-12"}
impostor.run("ip link set eth0 down")
eventually("the neighbour's answer", lambda: machines[13].run(ASK_THE_VICTIM, None).returncode == 0)
assert "fence.udp" in canary.judge(machines[13].run(f"{check} --only fence").stdout, state, "box-13")["fail"]

# The unit's filter has every call that was made.
appliance.run(as_its_user + " " + values("outgate.service", "ExecReload")[0])
run("pkill --oldest --exact outgate --uid 61500")
up.wait(60)


def calls_in(name):
    lines = run(["systemd-analyze", "syscall-filter", name]).stdout.splitlines()[1:] if name.startswith("@") else []
    return {name}.union(*(calls_in(line.strip()) for line in lines if line.strip() and "#" not in line))


allowed = set().union(*map(calls_in, values("outgate.service", "SystemCallFilter")[0].split()))
made = {line.split()[-1] for line in (home / "calls").read_text().splitlines() if line.strip()[0].isdigit()} - {"total", "...>"}
assert "landlock_restrict_self" in made and not made - allowed, made - allowed
