//! `allow`, and the remedies that name it.

use super::*;

const COMMENTED: &str = "# Ours.\nversion = 1\n\n[[fetch.allow]] # the first\nhost = 'a.ok.test'\n\n[upload]\n# max_file = '1MiB'\n";

#[test]
fn each_refusals_remedy_is_a_command_that_allows_just_that_at_once() {
    let world = World::new();
    let up = world.up("[[fetch.allow]]\nhost = 'a.ok.test'\nmethods = ['GET']\npaths = ['/guide']");
    for (method, url, command, still_refused) in [
        ("GET", "https://ok.test/", "allow ok.test --get", ("POST", "https://ok.test/")),
        ("GET", "http://ok.test:9999/", "allow ok.test:9999 --get --path /", ("PUT", "http://ok.test:9999/")),
        (
            "POST",
            "https://a.ok.test/notes",
            "allow a.ok.test --method POST --path /notes",
            ("POST", "https://a.ok.test/other"),
        ),
        (
            "GET",
            "https://b.ok.test/team/app.git/info/refs?service=git-upload-pack",
            "allow b.ok.test --git team/app",
            ("GET", "https://b.ok.test/team/other.git/info/refs?service=git-upload-pack"),
        ),
    ] {
        let refused = up.fetch(method, url, b"").text();
        assert!(refused.contains(&format!("`outgate {command}`")), "{refused}");
        world.outgate(command).exits(0).says("reloaded 1 running instance");
        assert_eq!(up.fetch(method, url, b"").reason(), "", "{url}");
        assert_eq!(up.fetch(still_refused.0, still_refused.1, b"").status, 403, "{still_refused:?}");
    }
    let hostile = up.get("https://a.ok.test/$(reboot);*").text();
    assert!(hostile.contains("path-not-allowed") && !hostile.contains("outgate allow"), "{hostile}");
}

#[test]
fn the_policy_keeps_its_comments_its_layout_and_its_line_ends() {
    let world = World::new();
    let added = "\n[[fetch.allow]]\nhost = \"docs.test\"\nmethods = [\"GET\"]\n";
    for line_end in ["\n", "\r\n"] {
        world.write("outgate.toml", COMMENTED.replace('\n', line_end));
        world.outgate("allow docs.test --get").exits(0);
        world.outgate("allow DOCS.test --get").exits(0).says("has that already");
        assert_eq!(world.read("outgate.toml"), format!("{COMMENTED}{added}").replace('\n', line_end));
    }
    for policy in [
        "version = 1",
        "\u{feff}version = 1\n[fetch]\nallow = [{ host = 'a.test' }] # kept\n",
        "version = 1\nfetch = { deny = [] } # kept\n",
        "version = 1\nfetch.allow = [] # kept\n[upload]",
    ] {
        world.write("outgate.toml", policy);
        world.outgate("allow https://docs.test/guide/?page=2").exits(0);
        world.outgate("policy explain https://docs.test/guide/one").exits(0);
        world.outgate("policy explain https://docs.test/other").exits(1);
        assert_eq!(world.read("outgate.toml").contains("# kept"), policy.contains("# kept"));
    }
    world.write("outgate.toml", "version = 1\n[profiles.grading]\n");
    world.outgate("allow db.test:5432 --tcp --profile grading").exits(0);
    world.outgate("policy explain tcp://db.test:5432 --profile grading").exits(0);
    world.outgate("policy explain tcp://db.test:5432").exits(1);
}

#[test]
fn what_no_rule_could_allow_is_refused_and_changes_nothing() {
    let world = World::new();
    world.set_policy(&format!("[fetch]\ndeny = ['no.test', 'ok.test/secret']\n{REGISTRIES}"));
    let before = world.read("outgate.toml");
    for (words, says) in [
        ("no.test", "deny list"),
        ("ok.test/secret/a", "is denied"),
        ("python.test", "pkg add"),
        ("169.254.169.254", "no policy can open it"),
        ("ok.test:70000", "not a host"),
        ("ok.test --path guide", "start with"),
        ("ok.test --tcp", "ok.test:22"),
        ("ok.test --git team/app --push BRANCH", "in place of BRANCH"),
        ("https://ok.test/team/app.git", "--git team/app.git"),
        ("ok.test --profile none", "no profile"),
    ] {
        world.outgate(&format!("allow {words}")).exits(2).says(says);
    }
    assert_eq!(world.read("outgate.toml"), before);
}

#[test]
#[ignore = "needs user namespaces and git"]
fn it_does_not_adopt_an_edit_that_a_sandbox_made() {
    let world = World::new();
    world.set_policy("");
    world.write("inner/outgate.toml", "version = 1\n");
    let user = User::ordinary(&world);
    user.run("echo \"fetch.allow = [{ host = 'no.test' }]\" >> inner/outgate.toml").exits(0);
    Ran::from(user.outgate("allow ok.test --policy inner/outgate.toml").output().unwrap())
        .exits(2)
        .says("has not been accepted");
    assert!(!world.read("inner/outgate.toml").contains("ok.test"));
}

#[test]
fn no_remedy_and_no_rule_from_a_trace_undoes_the_limits_of_another_rule() {
    let world = World::new();
    let up = world.up("[[fetch.allow]]\nhost = 'ok.test'\nports = [443]\npaths = ['/guide']\n\
        [[fetch.allow]]\nhost = 'a.ok.test'\npaths = ['/graphql']\ngraphql = {}\n\
        [[fetch.allow]]\nhost = 'b.ok.test'\nports = [80]\ngit = { repositories = ['team/app'] }");
    assert!(up.get("http://ok.test/guide").text().contains("`outgate allow ok.test:80 --get --path /guide`"));
    world.outgate("policy explain tcp://b.ok.test:443").exits(1).says("add 443 to the rule's ports");
    assert!(!up.fetch("POST", "https://a.ok.test/api/graphql", b"{}").text().contains("outgate allow"));

    world.outgate("policy suggest box").says("goes round the checks or limits of fetch.allow[1]");
    world.outgate("allow --from box").exits(0).says("a rule for a.ok.test is left out");
    assert_eq!(up.get("http://ok.test/guide").reason(), "");
    assert_eq!(up.fetch("POST", "https://a.ok.test/api/graphql", b"{}").reason(), "path-not-allowed");
    world.outgate("allow a.ok.test").exits(0).says("won't have the credential, checks or budget");
}
