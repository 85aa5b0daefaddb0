//! The GitHub Action. Its steps run here as a runner would run them, with no runner.

use std::collections::BTreeMap;

use serde_json::Value;

use super::*;

/// Runs the steps of `action.yml` until one fails, and returns the last.
fn run_action(world: &World, user: &User<'_>, inputs: &[(&str, &str)]) -> Ran {
    let action: Value = serde_saphyr::from_str(include_str!("../../../action.yml")).unwrap();
    let given = BTreeMap::from_iter(inputs.iter().copied());
    let expand = |expression: &Value| {
        let name =
            expression.as_str().unwrap().strip_prefix("${{ inputs.").unwrap().strip_suffix(" }}").unwrap();
        given.get(name).copied().or(action["inputs"][name]["default"].as_str()).unwrap().to_owned()
    };
    let runner = user.elsewhere.path();
    let mut last = None;
    for step in action["runs"]["steps"].as_array().unwrap() {
        let mut command = user.command("bash");
        command.args(["-eo", "pipefail", "-c", step["run"].as_str().unwrap()]);
        command.envs(step["env"].as_object().unwrap().iter().map(|(name, value)| (name, expand(value))));
        command.envs(
            ["GITHUB_OUTPUT", "GITHUB_PATH", "GITHUB_STEP_SUMMARY"].map(|name| (name, runner.join(name))),
        );
        command
            .env("RUNNER_TEMP", runner)
            .env("GITHUB_RUN_ID", "7")
            .env("GITHUB_ACTION_PATH", world.path("action"));
        let output = command.output().unwrap();
        let has_failed = !output.status.success();
        last = Some(Ran::from(output));
        if has_failed {
            break;
        }
    }
    last.unwrap()
}

#[test]
#[ignore = "needs user namespaces, curl, and tests/build-release"]
fn it_installs_runs_and_writes_a_summary_that_the_command_cant_forge() {
    let world = World::new();
    world.set_policy(&format!("{ALLOW_OK}[upload]"));
    // These two stand in for a runner whose kernel forbids user namespaces.
    world.write("bin/sysctl", "#!/bin/sh\n[ $2 = kernel.apparmor_restrict_unprivileged_userns ] && echo 1");
    world.write("bin/sudo", "#!/bin/sh\necho \"$@\" > $RUNNER_TEMP/sudo");
    let copy = format!(
        "chmod +x bin/*; mkdir -p action/deploy; cp -r {} action/deploy; cp {}/outgate-0*.tar.gz archive",
        in_the_project("deploy/action").display(),
        release().display()
    );
    shell(&world.path(""), &copy);
    let mut user = User::ordinary(&world);
    user.path = format!("{}:/usr/bin:/bin", world.path("bin").display());
    let read = |name: &str| std::fs::read_to_string(user.elsewhere.path().join(name)).unwrap();

    run_action(&world, &user, &[("run", "true"), ("archive", "archive"), ("sha256", "0")])
        .exits(2)
        .says("digest is");
    run_action(&world, &user, &[("run", "true"), ("archive", "https://files.test/a")])
        .exits(2)
        .says("needs its digest");

    let script = "curl -s https://ok.test/; echo; echo ::set-output name=x::$MODE
        curl -s 'http://upload.outgate.internal/%0A%0A<img src=x>' 'http://upload.outgate.internal/%0A%0A%3Cimg%3E' || true
        echo forged >> ${GITHUB_STEP_SUMMARY:-/dev/null}";
    let inputs = [("run", script), ("archive", "archive"), ("flags", "--env MODE=ci\n--label job=test")];
    let log = run_action(&world, &user, &inputs).exits(0).says("hello").out;
    let resume = log.lines().find_map(|line| line.strip_prefix("::stop-commands::")).unwrap();
    assert!(
        log.find("::stop-commands::") < log.find("::set-output name=x::ci")
            && log.ends_with(&format!("\n::{resume}::\n"))
    );
    assert_eq!(
        read("sudo"),
        "--non-interactive sysctl --write kernel.apparmor_restrict_unprivileged_userns=0\n"
    );

    let summary = read("GITHUB_STEP_SUMMARY");
    assert!(
        summary.contains("1 request to ok.test") && summary.contains("<img>") && !summary.contains("forged"),
        "{summary}"
    );
    assert!(summary.lines().skip(1).all(|line| line.is_empty() || line.starts_with("    ")), "{summary}");
    let outputs = read("GITHUB_OUTPUT");
    let evidence = outputs.lines().find_map(|line| line.strip_prefix("evidence=")).unwrap();
    world
        .outgate(&format!("trace verify --bundle {evidence}/trace.bundle --key {evidence}/trace.pub"))
        .exits(0);

    run_action(&world, &user, &[("run", "exit 7")]).exits(7);
    run_action(&world, &user, &[("run", "curl -s no.test || true"), ("fail-on-refusal", "true")]).exits(1);
    run_action(&world, &user, &[("run", "true"), ("policy", "missing.toml")]).exits(125);
    assert!(read("GITHUB_STEP_SUMMARY").ends_with("The step's log says why.\n"));
    assert_eq!(read("GITHUB_PATH").lines().count(), 1);
}

#[test]
#[ignore = "needs git and tests/install-lab"]
fn actionlint_takes_the_manuals_workflow_and_shellcheck_the_scripts() {
    let world = World::new();
    let manual = include_str!("../../../docs/github.md");
    let workflow = manual.split("```yaml\n").nth(1).unwrap().split("```").next().unwrap();
    let workflow = workflow.replace("OWNER/outgate@COMMIT", "./");
    world.write("action.yml", include_str!("../../../action.yml"));
    let lint = |workflow: &str| {
        world.write(".github/workflows/test.yml", workflow);
        let mut actionlint = Command::new(format!("{LAB_TOOLS}/conda/bin/actionlint"));
        Ran::from(actionlint.current_dir(world.path("")).output().unwrap())
    };
    shell(&world.path(""), "git init --quiet");
    lint(&workflow).exits(0);
    lint(&workflow.replace("fail-on-refusal:", "fail-on-refusals:"))
        .exits(1)
        .says("is not defined in action");
    shell(&in_the_project("deploy/action"), &format!("{LAB_TOOLS}/conda/bin/shellcheck install run"));
}
