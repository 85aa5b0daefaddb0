//! The deployments on a real Docker engine, a real Kubernetes node and gVisor.

use parking_lot::Mutex;

use super::*;

/// The engines name their control groups alike, and a cluster keeps two cores busy by itself.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

fn run_in_the_lab(program: &str) {
    assert!(
        Path::new(LAB_TOOLS).join("installed").exists(),
        "there is no {LAB_TOOLS}; run tests/install-lab"
    );
    let _turn = ONE_AT_A_TIME.lock();
    let ran = run_in_namespaces(&format!("lab/{program}"));
    // The containers were killed with their namespace, so nothing removed their empty groups.
    let groups = "/sys/fs/cgroup/outgate-lab /sys/fs/cgroup/k8s.io /sys/fs/cgroup/*/outgate-lab /sys/fs/cgroup/*/k8s.io";
    shell(Path::new("/"), &format!("find {groups} -depth -type d -delete 2> /dev/null || true"));
    ran.exits(0);
}

#[test]
#[ignore = "needs root, tests/install-lab and tests/build-release"]
fn an_attached_container_passes_the_check_and_stays_usable_as_root() {
    run_in_the_lab("attach.py");
}

#[test]
#[ignore = "needs root, tests/install-lab and tests/build-release"]
fn run_gives_an_image_the_brokers_for_a_user_who_is_not_root() {
    run_in_the_lab("run_image.py");
}

#[test]
#[ignore = "needs root, tests/install-lab and tests/build-release"]
fn under_compose_the_agent_starts_only_behind_the_internal_network() {
    run_in_the_lab("compose.py");
}

#[test]
#[ignore = "needs root, tests/install-lab and tests/build-release"]
fn a_sandbox_under_gvisor_passes_the_check_against_an_appliance() {
    run_in_the_lab("gvisor.py");
}

#[test]
#[ignore = "needs root, tests/install-lab and tests/build-release"]
fn beside_the_sidecars_only_the_brokers_leave_and_the_evidence_stays() {
    run_in_the_lab("sidecars.py");
}

#[test]
#[ignore = "needs root, tests/install-lab and tests/build-release"]
fn the_charts_shards_serve_pods_by_their_claims_and_are_stopped_together() {
    run_in_the_lab("chart.py");
}

#[test]
#[ignore = "needs root, tests/install-lab, tests/install-harnesses and tests/build-release"]
fn an_inspect_evaluation_has_each_phases_rules_and_a_receipt_in_its_log() {
    run_in_the_lab("inspect_eval.py");
}

#[test]
#[ignore = "needs root, tests/install-lab, tests/install-harnesses and tests/build-release"]
fn a_harbor_task_has_each_phases_network_policy_and_a_receipt_in_its_folder() {
    run_in_the_lab("harbor_task.py");
}
