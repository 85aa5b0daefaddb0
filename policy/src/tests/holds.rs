use super::*;

fn held(policy: &Policy, method: &str, url: &str, push: Option<&Push>) -> Option<(&'static str, String)> {
    let profile = &policy.profiles[DEFAULT_PROFILE];
    let target = Target::parse(url).unwrap();
    let query = url.split_once('?').map(|(_, query)| query);
    let ask = match method {
        "CONNECT" => FetchAttempt::Tunnel,
        _ => FetchAttempt::Request(Request {
            method,
            path: &target.path,
            query,
            is_tls: true,
            push,
            ..Request::default()
        }),
    };
    let hold =
        profile.hold(profile.decide_fetch(&target.destination, ask).unwrap(), &target.destination, ask)?;
    Some((hold.kind.name(), hold.target))
}

#[test]
fn a_hold_is_as_exact_as_its_rule() {
    let policy = policy(
        "[[fetch.allow]]\nhost = '*.ok.test'\napproval = true
         [[fetch.allow]]\nhost = 'free.test'
         [[fetch.allow]]\nhost = 'blind.test'\napproval = true\ninspect = false
         [[fetch.allow]]\nhost = 'api.test'\nmethods = ['GET']
         [[fetch.allow]]\nhost = 'api.test'\nmethods = ['DELETE']\napproval = true",
    );
    assert_eq!(held(&policy, "CONNECT", "a.ok.test", None), None);
    assert_eq!(held(&policy, "CONNECT", "blind.test", None), Some(("host", "blind.test:443".into())));
    assert_eq!(held(&policy, "GET", "https://a.ok.test/x", None), Some(("host", "a.ok.test:443".into())));
    assert_eq!(held(&policy, "GET", "https://free.test/", None), None);
    assert_eq!(held(&policy, "CONNECT", "api.test", None), None);
    assert_eq!(held(&policy, "GET", "https://api.test/a", None), None);
    assert_eq!(
        held(&policy, "DELETE", "https://api.test/a?k=v", None),
        Some(("request", "DELETE https://api.test/a".into()))
    );
}

#[test]
fn a_held_push_names_its_commits_and_leaves_fetches_alone() {
    let policy = policy(
        "[[fetch.allow]]\nhost = 'code.test'\ngit = { repositories = ['t/a'], push = ['main'], approval = true }",
    );
    let updates =
        vec![RefUpdate { name: "refs/heads/main".into(), commit: "c0ffee".into(), is_delete: false }];
    let url = "https://code.test/t/a.git/git-receive-pack";
    let push = Push { updates, has_options: false };
    assert_eq!(
        held(&policy, "POST", url, Some(&push)),
        Some(("push", "https://code.test/t/a refs/heads/main to c0ffee".into()))
    );
    // git probes with an empty push before a large one.
    assert_eq!(held(&policy, "POST", url, Some(&Push::default())), None);
    assert_eq!(held(&policy, "POST", "https://code.test/t/a.git/git-upload-pack", None), None);
}

#[test]
fn another_spelling_does_not_slip_past_a_held_path_to_a_wider_rule() {
    let policy = policy(
        "[[fetch.allow]]\nhost = 'api.test'\npaths = ['/admin/**']\napproval = true
         [[fetch.allow]]\nhost = 'api.test'\ninspect = true",
    );
    assert_eq!([get(&policy, "api.test/ADMIN/x"), get(&policy, "api.test//admin/x")], ["path-ambiguous"; 2]);
    assert_eq!(held(&policy, "GET", "https://api.test/other", None), None);
}

#[test]
fn broken_glass_has_the_hosts_and_ports_that_were_named() {
    let has = |scope: &str, destination: &str| {
        scope.parse::<GlassScope>().unwrap().has(&Destination::parse(destination, None).unwrap())
    };
    assert!(has("*", "a.test:443") && has("*.a.test", "b.a.test:80") && has("[::1]:22", "[::1]:22"));
    assert!(!has("*", "a.test:22") && !has("a.test:22", "a.test:443") && !has("*.a.test", "a.test:80"));
    assert!("https://a.test/".parse::<GlassScope>().is_err());
}

#[test]
fn a_hold_beats_every_rule_that_would_admit_the_request_with_none() {
    let holding =
        "[[fetch.allow]]\nhost = '*.test'\nmethods = ['POST']\npaths = ['/deploy']\napproval = true\n";
    for other in ["", "credential = 'key'", "inspect = false", "paths = ['/**']", "deny_json = { a = ['b'] }"]
    {
        let other = format!("[[fetch.allow]]\nhost = 'api.test'\n{other}\n");
        for rules in [format!("{holding}{other}"), format!("{other}{holding}")] {
            let policy = policy(&format!("[credentials.key]\nfrom_env = 'KEY'\n{rules}"));
            let request = Some(("request", "POST https://api.test/deploy".to_owned()));
            assert_eq!(held(&policy, "POST", "https://api.test/deploy", None), request, "{rules}");
            assert_eq!(held(&policy, "POST", "https://api.test/other", None), None);
            assert_eq!(verdict(&policy, DEFAULT_PROFILE, "POST", "api.test/%44eploy/"), "path-ambiguous");
            assert_eq!(
                verdict(&policy, DEFAULT_PROFILE, "GET", "api.test/deploy?_method=post"),
                "method-not-allowed"
            );
            assert!(
                policy.profiles[DEFAULT_PROFILE]
                    .inspects_at(&Destination::parse("api.test", Some(443)).unwrap())
            );
        }
    }
    let tcp =
        policy(&format!("{holding}[[fetch.allow]]\nhost = 'api.test'\nprotocol = 'tcp'\nports = [443]"));
    assert_eq!(held(&tcp, "CONNECT", "api.test", None), Some(("host", "api.test:443".to_owned())));
}

#[test]
fn a_wider_rule_is_no_way_round_the_approval_of_a_push() {
    let policy = policy(
        "[[fetch.allow]]\nhost = 'code.test'
         [[fetch.allow]]\nhost = 'code.test'\ngit = { repositories = ['team/app'], push = ['main'], approval = true }",
    );
    let url = "https://code.test/team/app.git/git-receive-pack";
    let kind = |names: &[&str]| {
        let update = |name: &&str| RefUpdate {
            name: format!("refs/heads/{name}"),
            commit: "c".into(),
            is_delete: false,
        };
        let push = Push { updates: names.iter().map(update).collect(), has_options: false };
        held(&policy, "POST", url, Some(&push)).map(|(kind, _)| kind)
    };
    assert_eq!(
        [kind(&["main"]), kind(&["other", "main"]), kind(&["other"])],
        [Some("push"), Some("push"), None]
    );
    assert_eq!(held(&policy, "POST", url, None).map(|(kind, _)| kind), Some("request"));
    for respelt in
        ["Team/App.git/git-receive-pack", "team/app/git-receive-pack?a", "team//app/git-receive-pack"]
    {
        assert_eq!(
            verdict(&policy, DEFAULT_PROFILE, "POST", &format!("code.test/{respelt}")),
            "path-ambiguous"
        );
    }
}
