//! A git repository behind a mock origin, served by git itself.

use std::io::Write;
use std::process::{Command, Stdio};

use outgate_fixtures::{Origin, Reply, Seen};

use super::{World, shell};

/// Serves `/team/app.git` for fetches and pushes. Its one file, README, says `cloned`.
pub(crate) fn serve_repository(world: &World, origin: &Origin) {
    let made = "git init -q app; cd app; echo cloned > README; git add .; git -c user.name=a -c user.email=a@a.test commit -qm a";
    shell(world.root(), made);
    for path in ["info/refs", "git-upload-pack", "git-receive-pack"] {
        let repository = world.root().join("app");
        origin.answer(&format!("/team/app.git/{path}"), move |seen: &Seen| {
            let service = if seen.target.ends_with("receive-pack") { "receive-pack" } else { "upload-pack" };
            let is_discovery = seen.method == "GET";
            let mut git = Command::new("git");
            // The tests hand their files to another user.
            let config = repository.with_extension("config");
            std::fs::write(&config, "[safe]\ndirectory = *").unwrap();
            git.args([service, "--stateless-rpc"])
                .args(is_discovery.then_some("--advertise-refs"))
                .arg(&repository);
            let mut git = git
                .env("GIT_CONFIG_GLOBAL", config)
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap();
            git.stdin.take().unwrap().write_all(&seen.body).unwrap();
            let banner = format!("# service=git-{service}\n");
            let banner =
                if is_discovery { format!("{:04x}{banner}0000", banner.len() + 4) } else { String::new() };
            let kind = format!(
                "application/x-git-{service}-{}",
                if is_discovery { "advertisement" } else { "result" }
            );
            Reply::ok([banner.into_bytes(), git.wait_with_output().unwrap().stdout].concat())
                .with("content-type", &kind)
        });
    }
}
