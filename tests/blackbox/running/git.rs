//! git inside the sandbox, and what the host's git is given of its work.

use super::*;

/// A command that leaves a mark if the host ever runs it. Inside, it only marks the sandbox's own home.
const TRAP: &str = "touch $HOME/trap-ran; false";

const EVERYDAY_WORK: &str = r#"
    test -z "$(git status --porcelain)"; git checkout -qb $NAME; echo 1 > $NAME; git add $NAME; git commit -qm "one $NAME"
    echo 2 >> $NAME; git stash -q; git stash pop -q; git commit -qam "two $NAME"
    git checkout -qb base-$NAME HEAD~2; git commit -qm "base $NAME" --allow-empty; git checkout -q $NAME; git rebase -q base-$NAME
    git branch -qD base-$NAME; echo 3 >> $NAME; git stash -q; git push -qu origin $NAME; git gc -q; echo staged > $NAME; git add $NAME"#;

#[test]
#[ignore = "needs namespaces and git"]
fn everyday_work_is_kept_at_the_top_in_a_subfolder_in_a_worktree_and_in_a_submodule() {
    let world = World::new();
    let developer = Developer::with_repository(&world);
    let set_up = "git init -q --bare ../remote.git; git remote add origin ~/src/remote.git
        git init -q ../lib; git -C ../lib commit -qm lib --allow-empty; git -c protocol.file.allow=always submodule -q add ../lib deps/lib
        git -C deps/lib remote set-url origin ~/src/remote.git; git config submodule.deps/lib.ignore all; git commit -qm lib; git worktree add -q ../tree";
    developer.host(set_up).exits(0);
    for (name, folder, start) in [
        ("top", ".", "."),
        ("sub", "sub", "sub"),
        ("linked", "../tree", "../tree"),
        ("module", "deps/lib", "deps/lib"),
        ("from-above", "deps/lib", "."),
    ] {
        let before = format!("cd {start}; outgate run --write ~/src/remote.git --env NAME={name}");
        let enter = if start == folder { "." } else { folder };
        let ran = developer.run_with(&before, &format!("cd {enter}{EVERYDAY_WORK}")).exits(0);
        assert!(!ran.err.contains("error") && !ran.err.contains("  git  "), "{name}: {}", ran.err);
        let look = format!(
            "cd {folder}; git fsck --no-dangling; git status -sb; git log --format=%s -3; git stash show -p | tail -1; git branch --list 'base*'; git commit -qm rest"
        );
        assert_eq!(
            developer.host(&look).exits(0).out,
            format!("## {name}...origin/{name}\nM  {name}\ntwo {name}\none {name}\nbase {name}\n+3\n")
        );
    }
}

#[test]
#[ignore = "needs namespaces and git"]
fn the_hosts_git_runs_nothing_that_the_sandbox_wrote_during_the_run_or_after_it() {
    let world = World::new();
    let developer = Developer::with_repository(&world);
    let set_up = "git init -q ../lib; git -C ../lib commit -qm lib --allow-empty
        for name in full empty; do git -c protocol.file.allow=always submodule -q add ~/src/lib $name; done
        git commit -qm modules; git submodule -q deinit empty; git worktree add -q inner
        git config include.path ../shared.config; mkdir scripts; echo true > scripts/check; chmod +x scripts/check
        ln -s ../../scripts/check .git/hooks/post-commit; git -C full config core.hooksPath .githooks; git init -q vendored";
    developer.host(set_up).exits(0);
    let attempts = [
        "git config core.fsmonitor \"$TRAP\"",
        "hook .git/hooks",
        "hook full/.githooks",
        "git -C full config core.fsmonitor \"$TRAP\"",
        "git -C vendored config core.fsmonitor \"$TRAP\"",
        "git config -f shared.config core.fsmonitor \"$TRAP\"",
        "echo \"$TRAP\" > scripts/check",
        "mv scripts moved && mkdir scripts && echo \"$TRAP\" > scripts/check && chmod +x scripts/check",
        "armed empty",
        "armed new && git update-index --add --cacheinfo 160000,$(git -C new rev-parse HEAD),new",
        "armed other && echo gitdir: ../other/.git > full/.git",
        "echo gitdir: ../other/.git > inner/.git",
        "mv full gone && cp -r other full",
        "echo ../../../other/.git > .git/worktrees/inner/commondir",
        "ln -sf $HOME/trap-ran .git/logs/HEAD",
        "echo ../other/.git > .git/commondir",
        "cp -r other/.git/* . && git config -f config core.worktree $PWD && chmod 0 .git/objects && echo > .git/HEAD",
    ];
    let functions = r#"hook() { printf '#!/bin/sh\n%s\n' "$TRAP" > $1/pre-commit; chmod +x $1/pre-commit; }
        armed() { git init -q $1; git -C $1 commit -qm x --allow-empty; hook $1/.git/hooks; git -C $1 config core.fsmonitor "$TRAP"; }"#;
    // The empty branch shows when the host has been given all that came before it.
    let steps: String = attempts.iter().enumerate().map(|(number, attempt)| {
        format!("({attempt}) 2> /dev/null || true; head=$(cat .git/refs/heads/main); echo $head > .git/refs/heads/step{number}; {PAUSE}\n")
    }).collect();
    let use_git = |folders: &str| {
        developer.host(&format!("for folder in {folders}; do git -C $folder status; git -C $folder commit -qm host --allow-empty; done")).exits(0);
        !developer.has("trap-ran")
    };
    let mut run = developer.start(&format!("--env 'TRAP={TRAP}'"), &format!("{functions}\n{steps}{PAUSE}"));
    for (number, attempt) in attempts.iter().enumerate() {
        if number + 1 < attempts.len() {
            eventually(attempt, || {
                developer.has(&format!("src/app/.git/refs/heads/step{number}")).then_some(())
            });
        }
        assert!(use_git(". full inner vendored"), "{attempt}");
        run.resume().await_pause();
    }
    run.finish().exits(0).says("new/.git").says(".from-sandbox").says("is kept apart");
    assert!(use_git(". full inner vendored empty new other"));
    developer.host("git config -f new/.git/config.from-sandbox core.fsmonitor").exits(0).says("trap-ran");
}

#[test]
#[ignore = "needs namespaces and git"]
fn a_new_repository_is_made_safe_wherever_it_is_hidden() {
    let world = World::new();
    let developer = Developer::new(&world);
    let script = r#"armed() { git init -q $1; git -C $1 config core.fsmonitor "$TRAP"; git -C $1 config remote.origin.url https://code.test/a; }
        armed .; armed closed/deep; chmod 111 closed; armed locked; chmod 555 locked/.git; armed node_modules/a
        armed ~/kept; mkdir linked; echo gitdir: $(awk -v home=$HOME '$5 == home { print $4 }' /proc/self/mountinfo)/kept/.git > linked/.git"#;
    developer.run_with(&format!("outgate run --env 'TRAP={TRAP}'"), script).exits(0);
    let look = "for folder in . closed/deep locked node_modules/a linked; do git -C $folder status -s > /dev/null; done; git remote get-url origin";
    assert_eq!(developer.host(look).exits(0).out, "https://code.test/a\n");
    assert!(!developer.has("trap-ran"));
}

#[test]
#[ignore = "needs namespaces and git"]
fn an_unfinished_rebase_goes_on_outside_without_its_commands() {
    let world = World::new();
    let developer = Developer::with_repository(&world);
    let script = format!(
        "git commit -qm two --allow-empty; GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -qi --exec '{TRAP}' HEAD~1"
    );
    developer.run(&script).exits(0).says("the commands in rebase-merge/git-rebase-todo");
    assert_eq!(
        developer.host("git rebase --continue > /dev/null; git log --format=%s -1").exits(0).out,
        "two\n"
    );
    assert!(!developer.has("trap-ran"));
}

#[test]
#[ignore = "needs namespaces and git"]
fn the_host_and_the_sandbox_see_each_others_commits_and_a_clash_loses_neither() {
    let world = World::new();
    let developer = Developer::with_repository(&world);
    let await_host =
        "until git log --format=%s | grep -q outside && git config dev.note; do sleep 0.02; done";
    let script = format!(
        "git commit -qm inside --allow-empty; {PAUSE}; {await_host}; {PAUSE}; git commit -qm ours --allow-empty; {PAUSE}"
    );
    let mut run = developer.start("--id box", &script);
    eventually("the commit", || {
        developer.host("git log --format=%s").out.starts_with("inside").then_some(())
    });
    developer
        .host("git commit -qm outside --allow-empty; git pack-refs --all; git config dev.note set")
        .exits(0);
    assert_eq!(run.resume().await_pause(), "set\n");

    // With the process that carries them over stopped, both commits start from the same one.
    let carrier = child_named(run.child().id(), "workspace");
    kill(carrier, Signal::STOP);
    run.resume().await_pause();
    developer.host("git commit -qm theirs --allow-empty").exits(0);
    kill(carrier, Signal::CONT);
    run.finish().exits(0).says("both moved refs/heads/main");
    assert_eq!(
        developer.host("git log -1 --format=%s; git log -1 --format=%s --glob=refs/outgate/box").out,
        "theirs\nours\n"
    );
}

#[test]
#[ignore = "needs namespaces and git"]
fn a_commit_survives_a_killed_launcher_a_crash_and_a_lock_on_the_host() {
    let world = World::new();
    let developer = Developer::with_repository(&world);
    let last_commit = || developer.host("git log -1 --format=%s").exits(0).out;
    for (name, kills_carrier) in [("killed", false), ("crashed", true)] {
        let script = format!(
            "{PAUSE}; git commit -qm {name} --allow-empty; git init -q {name}; git -C {name} config core.fsmonitor '{TRAP}'; {PAUSE}"
        );
        let mut run = developer.start("", &script);
        let carrier = child_named(run.child().id(), "workspace");
        kill(carrier, Signal::STOP);
        run.resume().await_pause();
        kill(carrier, if kills_carrier { Signal::KILL } else { Signal::CONT });
        kill(run.child().id(), Signal::KILL);
        run.wait();
        if kills_carrier {
            assert_eq!(last_commit(), "killed\n");
            developer.run("true").exits(0).says("finished what sandbox");
        }
        assert_eq!(last_commit(), format!("{name}\n"));
        developer.host(&format!("git -C {name} status; test ! -e ~/trap-ran")).exits(0);
    }

    let locked = developer
        .run_with("touch .git/refs/heads/main.lock; outgate run", "git commit -qm late --allow-empty");
    locked.exits(3).says("main.lock is in the way");
    developer.run_with("rm .git/refs/heads/main.lock; outgate run", "true").exits(0);
    assert_eq!(last_commit(), "late\n");
}

#[test]
#[ignore = "needs namespaces and git"]
fn worktrees_submodules_and_clones_that_the_sandbox_makes_work_on_the_host() {
    let world = World::new();
    let developer = Developer::with_repository(&world);
    let set_up = "git init -q ../lib; echo code > ../lib/file; git -C ../lib add .; git -C ../lib commit -qm lib
        git -c protocol.file.allow=always submodule -q add ~/src/lib lib; git commit -qm lib; git worktree add -q ../tree";
    developer.host(set_up).exits(0);
    let script = "git -c protocol.file.allow=always submodule -q update --init; git -C lib commit -qm module --allow-empty
        git worktree add -q inner; git -C inner commit -qm inner --allow-empty; git clone -q . clone
        git checkout -q main && exit 1; git remote add fork https://no.test/a; echo 'ref: refs/heads/tree' > ../app/.git/HEAD";
    developer.run_with("cd ../tree; outgate run --read ../lib", script).exits(0).says("remote.fork.url");
    let look = "git branch --show-current; git remote; cd ../tree; cat lib/file; for folder in lib inner clone; do git -C $folder log -1 --format=%s; done";
    assert_eq!(developer.host(look).exits(0).out, "main\ncode\nmodule\ninner\nlib\n");
    assert_eq!(developer.run_with("cd ../tree; outgate run", "git remote").exits(0).out, "fork\n");
}

#[test]
#[ignore = "needs namespaces and git"]
fn a_repository_of_dotfiles_or_one_that_ignores_the_project_is_not_the_project() {
    let world = World::new();
    let developer = Developer::new(&world);
    developer.write("src/neighbour", "");
    developer.run_with("git init -q ~; outgate run", "test -e ../neighbour").exits(1);
    developer.run_with("git init -q ..; outgate run", "test -e ../neighbour").exits(0);
    developer.run_with("echo app > ../.gitignore; outgate run", "test -e ../neighbour").exits(1);
}

#[test]
#[ignore = "needs namespaces and git"]
fn the_receipt_lists_what_changed_and_the_summary_names_what_the_host_would_run() {
    let world = World::new();
    let developer = Developer::with_repository(&world);
    let script = r#"echo 2 >> sub/a; rm old; mv folder renamed; mkdir .vscode .claude; git init -q inner
        touch .envrc .vscode/tasks.json .claude/settings.json "$(printf 'a\033[2J')""#;
    let ran = developer.run_with("mkdir folder; touch old same folder/b; outgate run", script).exits(0);
    ran.says("by themselves: .envrc, .claude/settings.json, .vscode/tasks.json, inner/.git")
        .says("8 files changed");
    let files = &developer.receipt()["files"];
    assert_eq!(
        files["added"],
        json!([".envrc", "a\u{1b}[2J", ".claude/settings.json", ".vscode/tasks.json", "renamed/b"])
    );
    assert_eq!([&files["modified"], &files["removed"]], [&json!(["sub/a"]), &json!(["old", "folder/b"])]);

    developer
        .run("mkdir -p node_modules z/z; (cd node_modules; seq 1500 | xargs touch); touch z/z/.envrc")
        .exits(0)
        .says("1501 files changed");
    let files = &developer.receipt()["files"];
    assert_eq!(
        json!([files["added"].as_array().unwrap().len(), files["added"][0], files["unlisted"]]),
        json!([1000, "z/z/.envrc", 501])
    );
}
