//! Ways in which git work could be lost or spoiled between the sandbox and the host.

use super::*;

#[test]
#[ignore = "needs namespaces and git"]
fn deleting_or_replacing_the_repository_inside_takes_nothing_from_the_host() {
    let world = World::new();
    let developer = Developer::with_repository(&world);
    developer.host("git branch keep; git tag v1; echo more > sub/new; git add sub; git stash -q").exits(0);
    let look = || developer.host("git for-each-ref; git reflog; git ls-files --stage").exits(0).out;
    let before = look();
    let slowly = "rm -r .git/refs .git/logs .git/index; sleep 0.3; rm -rf .git || true";
    developer.run(slowly).says("the host's is as it was");
    assert_eq!(look(), before);

    let ran = developer.run("rm -rf .git || true; git init -q; git commit -qm anew --allow-empty").exits(0);
    assert_eq!(look(), before);
    let kept = ran.err.split("kept apart, in ").nth(1).unwrap().lines().next().unwrap();
    assert_eq!(developer.host(&format!("git --git-dir {kept} log --format=%s")).exits(0).out, "anew\n");

    developer.run("git branch -qD keep").exits(0).says("were deleted: refs/heads/keep (was ");
}

#[test]
#[ignore = "needs namespaces and git"]
fn what_both_sides_stage_at_the_same_moment_is_all_staged() {
    let world = World::new();
    let developer = Developer::with_repository(&world);
    let mut run = developer.start("", &format!("{PAUSE}; echo 1 > inside; git add inside; {PAUSE}"));
    // The lock keeps the sandbox's index from the host, whose own then changes under it.
    developer.host("touch .git/index.lock").exits(0);
    run.resume().await_pause();
    let stage = "cp .git/index .git/mine; echo 2 > outside; GIT_INDEX_FILE=$PWD/.git/mine git add outside
        mv .git/mine .git/index; rm .git/index.lock";
    developer.host(stage).exits(0);
    run.finish().exits(0);
    assert_eq!(developer.host("git status --porcelain").exits(0).out, "A  inside\nA  outside\n");
}

#[test]
#[ignore = "needs namespaces and git"]
fn a_worktree_in_the_sandboxs_home_keeps_its_index_for_the_next_run() {
    let world = World::new();
    let developer = Developer::with_repository(&world);
    developer.run("git worktree add -q ~/feature -b feature").exits(0).says("worktrees/feature");
    developer.run("cd ~/feature; echo 1 > new; git add new; git commit -qm new").exits(0);
    let look = "git show --format= --name-status feature; git worktree list | wc -l";
    assert_eq!(developer.host(look).exits(0).out, "A\tnew\n1\n");
}

#[test]
#[ignore = "needs namespaces and git"]
fn a_clone_made_inside_stands_alone_and_a_sparse_checkout_reaches_the_host() {
    let world = World::new();
    let developer = Developer::with_repository(&world);
    developer.host("mkdir other; echo 1 > other/file; git add other; git commit -qm other").exits(0);
    developer.run("git clone -q . clone; git sparse-checkout set sub").exits(0);
    let look = "git sparse-checkout list; git sparse-checkout disable; cat other/file
        mv clone ..; mv .git .gone; git -C ../clone fsck";
    assert_eq!(developer.host(look).exits(0).out, "sub\n1\n");
}

#[test]
#[ignore = "needs namespaces and git"]
fn unfinished_work_is_not_cleared_with_the_home() {
    let world = World::new();
    let developer = Developer::with_repository(&world);
    developer.host("touch .git/refs/heads/main.lock").exits(0);
    developer.run("git commit -qm inside --allow-empty").exits(3);
    developer.host("outgate home clear").exits(2).says("unfinished work");
    developer.host("rm .git/refs/heads/main.lock; outgate home clear").exits(0);
    assert_eq!(developer.host("git log -1 --format=%s").exits(0).out, "inside\n");
}

#[test]
#[ignore = "needs namespaces and git"]
fn the_policy_stops_no_stash_or_reset_and_its_unchanged_copies_stop_no_other_project() {
    let world = World::new();
    let developer = Developer::with_repository(&world);
    developer.host("git rm -q --cached outgate.toml; git commit -qm untracked").exits(0);
    developer.run("touch new; git stash -qu; git stash pop -q; git clean -qf; test -e outgate.toml").exits(0);
    developer.host("! grep outgate .git/info/exclude").exits(0);

    developer.run("git add -f outgate.toml; git commit -qm policy; git worktree add -q tree").exits(0);
    developer.host("mkdir ../other; cp outgate.toml ../other; cd ../other; outgate run -- true").exits(0);
    developer.host("cd tree; outgate run -- true").exits(125).says("policy accept");

    developer.host("echo '# more' >> outgate.toml; git commit -qam more").exits(0);
    developer.run("git reset -q --hard HEAD~1").exits(0);
}
