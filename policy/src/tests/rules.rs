use super::*;

const KEY: &str = "[credentials.key]\nfrom_env = 'KEY'\n";

fn rules(tables: &[&str]) -> Policy {
    policy(
        &tables.iter().fold(KEY.to_owned(), |text, keys| format!("{text}[[fetch.allow]]\nhost = {keys}\n")),
    )
}

#[test]
fn a_denied_path_is_denied_in_every_spelling_and_its_neighbours_are_not() {
    let policy = policy(
        "[fetch]\ndeny = ['ok.test/Team/Secret.git', 'ok.test/api/**/team/secret']\n[[fetch.allow]]\nhost = 'ok.test'",
    );
    let denied = "/team/secret /team/secret/ /TEAM/secret.GIT/info/refs /team/secret.git.git //team///secret /team%2fsecret \
        /%74eam/%2573ecret /team;a=1/secret;b /team/secret. /team/secret%20/x /team/secret%09 /team/secret%3Fx /team/secret%23x \
        /team/%C5%BFecret /team/secret/.git/HEAD /team/.git/secret /api/v4/projects/team%2Fsecret/archive";
    let climbing = "/team/./secret /team/x/../secret /team/x/%2e%2e/secret /team/x/%252e%252e/secret /team/x/..%20/secret \
        /team%5csecret /team/secret%00 /team/%u0073ecret /team/%252525252573ecret";
    let others = "/ /team /team/secrets /team/secret-2 /other/team/secret /team/secret.js /100%25unique";
    for (paths, expected) in [(denied, "path-denied"), (climbing, "path-ambiguous"), (others, "allow")] {
        for path in paths.split_whitespace() {
            assert_eq!(get(&policy, &format!("ok.test{path}")), expected, "{path}");
        }
    }
}

#[test]
fn a_host_is_inspected_unless_the_policy_says_not_and_no_rule_needs_it() {
    let allowed = "allow = [
        { host = 'a.test' }, { host = 'b.test', methods = ['GET'] }, { host = 'c.test', inspect = false },
        { host = 'c.test', ports = [8443], credential = 'key' }, { host = 'd.test', inspect = false, websocket = true },
        { host = 'e.test', inspect = true }, { host = 'f.test', secrets = 'refuse' },
    ]";
    let inspected = |top: &str, own: &str| {
        let policy = policy(&format!("{KEY}[fetch]\n{top}\n[profiles.own.fetch]\n{own}\n{allowed}"));
        let is_inspected = |letter: &char| {
            policy.profiles["own"]
                .inspects_at(&Destination::parse(&format!("{letter}.test"), Some(443)).unwrap())
        };
        String::from_iter(('a'..='f').filter(is_inspected))
    };
    assert_eq!(inspected("", ""), "abcef");
    assert_eq!(inspected("inspect = false", ""), "bcef");
    assert_eq!(inspected("inspect = false", "inspect = true"), "abcef");
}

#[test]
fn a_method_in_the_query_is_judged_where_methods_are() {
    let policy = rules(&["'read.test'\nmethods = ['GET']", "'any.test'"]);
    let refused = "_method=DELETE a=1&_method=put a=1;%5Fmethod=POST .method=PURGE $httpMethod=DELETE _HttpMethod=PATCH \
        X-HTTP-Method-Override=DELETE _method[]=DELETE method=delete";
    for query in refused.split_whitespace() {
        assert_eq!(get(&policy, &format!("read.test/a?{query}")), "method-not-allowed", "{query}");
        assert_eq!(get(&policy, &format!("any.test/a?{query}")), "allow", "{query}");
    }
    for query in [
        "_method=GET",
        "method=search",
        "Method=cosine",
        "httpMethod=all",
        "payment_method=post",
        "q=_method%3DDELETE",
        "_method=",
    ] {
        assert_eq!(get(&policy, &format!("read.test/a?{query}")), "allow", "{query}");
    }
}

#[test]
fn a_json_field_is_found_as_any_parser_would_find_it() {
    let fields = "{ 'tools[].type' = ['web_search*'], mcp_servers = ['*'], '**.source.*' = ['url'], store = [true, 1] }";
    let policy = rules(&[&format!("'a.test'\ndeny_json = {fields}")]);
    let filter = policy.profiles[DEFAULT_PROFILE].rules[0].deny_json.as_ref().unwrap();
    let denied = [
        r#"{"tools": [{"type": "x"}, {"type": "web_search_2"}]}"#,
        r#"{"tools": {"type": ["WEB_SEARCH"]}}"#,
        r#"[{"T\u006fols": [{"type": "web\u005fsearch"}]}]"#,
        r#"{"tools": [{"type": "web_search", "type": "x"}], "tools": []}"#,
        r#"{"toolſ": [{"type": "web_search"}]}"#,
        r#"{"mcpServers": [{}]}"#,
        r#"{"a": [{"b": {"source": {"kind": "url"}}}]}"#,
        r#"{"store": 1.0}"#,
        r#"{"store": "true"}"#,
    ];
    let allowed = [
        r#"{"tools": [{"type": "custom", "name": "web_search"}], "text": "web_search"}"#,
        r#"{"mcp_servers": null}"#,
        r#"{"mcp_servers": [], "store": false}"#,
    ];
    let unreadable =
        [r#"{"tools": []} {}"#, "{'tools': []}", r#"{"a": NaN}"#, "\u{feff}{}", &"[".repeat(200)];
    for (bodies, expected) in
        [(&denied[..], "body-denied"), (&allowed, "allow"), (&unreadable, "body-unreadable")]
    {
        for body in bodies {
            assert_eq!(
                filter.check(body.as_bytes()).map_or_else(|refusal| refusal.reason.code(), |()| "allow"),
                expected,
                "{body}"
            );
        }
    }
}

#[test]
fn keys_that_would_void_each_other_are_errors() {
    for (keys, advice) in [
        ("'*.a.test'\nprotocol = 'tcp'\nports = [22]", "name the exact host"),
        ("'a.test'\nprotocol = 'tcp'", "ports = [22]"),
        ("'a.test'\nprotocol = 'tcp'\nports = [22]\ncredential = 'key'", "a rule of its own"),
        ("'a.test'\ninspect = false\nmethods = ['GET']", "remove one"),
        ("'a.test'\nwebsocket = true\ndeny_json = { a = ['b'] }", "a rule of its own"),
        ("'a.test'\ndeny_json = { 'tools[0].type' = ['b'] }", "join keys with dots"),
        ("'a.test'\ndeny_json = { 'tools.0.type' = ['b'] }", "no index"),
        ("'a.test'\ndeny_json = { tools.type = ['b'] }", "in quotes"),
        ("'a.test'\n[fetch]\ndeny = ['10.0.0.0/8']", "deny single addresses"),
        ("'a.test'\ndeny_json = { a = [] }", "list the values"),
        ("'a.test'\npaths = ['/']\ngit = { repositories = ['a/b'] }", "a rule of its own"),
        ("'a.test'\ngit = { repositories = ['https://a.test/a/b'] }", "\"team/app\""),
        ("'a.test'\ngit = { repositories = ['a/b'], push = true }", "[\"refs/*\"] for all"),
        ("'a.test'\ngit = { repositories = ['a/b'], push = ['a..b'] }", "\"agent/*\""),
        ("'a.test'\ngit = { repositories = ['a/b'], delete = true }", "push = "),
        ("'a.test'\nmax_depth = 1", "remove `max_depth`"),
        ("'a.test'\n[fetch]\ndeny = ['https://a.test/a/b']", "write \"a.test/a/b\""),
        ("'a.test'\n[fetch]\ndeny = ['a.test/**/.git']", "a bare \".git\""),
        ("'a.test'\n[listen]\nhosts = { 'a.test' = '127.0.0.2' }", "protocol = \"tcp\""),
        ("'a.test'\n[upstream]\nproxy = 'http://me:pw@p.test'", "proxy_credential"),
        ("'a.test'\n[upstream]\nproxy = 'socks5://p.test'", "http or https URL"),
        ("'a.test'\n[upstream]\nproxy_credential = 'key'", "add `proxy`"),
    ] {
        let text = format!("version = 1\n{KEY}[[fetch.allow]]\nhost = {keys}");
        let error = Policy::parse(&text).expect_err(keys);
        assert!(error.fix.contains(advice), "{}", error.render(&text, "policy"));
    }
}

#[test]
fn a_valid_rule_that_can_hardly_be_meant_draws_a_warning() {
    for (keys, advice) in [
        ("methods = ['GTE']", "did you mean GET?"),
        ("paths = ['/v1/{id}']", "write * for any one segment"),
        ("git = { repositories = ['a.test/team/app'] }", "write \"team/app\""),
        ("methods = ['POST']\nwebsocket = true", "add GET to the rule's methods"),
        ("ports = [80]\ncredential = 'key'", "use the host's https port"),
        ("methods = ['GET', 'PROPFIND', 'PURGE']", ""),
    ] {
        let policy = rules(&[&format!("'a.test'\n{keys}")]);
        assert_eq!(policy.warnings.iter().map(|warning| warning.fix.as_str()).collect::<String>(), advice);
    }
}

#[test]
fn lint_warns_of_rules_that_do_not_do_what_they_seem_to() {
    let git = "'a.test'\ngit = { repositories = ['a/b'], push = ['x'] }";
    for (tables, expected) in [
        (&["'a.test'", "'a.test'\nmethods = ['GET']"][..], "shadowed 1"),
        (&["'a.test'\npaths = ['/a/**']", "'a.test'\npaths = ['/a/*/b', '/a/c/**']"], "shadowed 1"),
        (&["'a.test'\npaths = ['/a/*']", "'a.test'\npaths = ['/a/**']\nports = [443]"], "bypassed 0"),
        (&["'a.test'\nmethods = ['GET']", "'a.test'\nmethods = ['POST']"], ""),
        (&["'a.test'", "'a.test'\nmethods = ['GET']\ncredential = 'key'"], ""),
        (&["'*.b.a.test'\n[fetch]\ndeny = ['*.a.test']"], "shadowed 0"),
        (&["'*.a.test'", "'b.a.test'\nmethods = ['GET']"], "bypassed 1"),
        (&["'*.a.test'", "'b.a.test'\nmax_bytes_out = 9"], ""),
        (&["'*.a.test'\nmax_depth = 1", "'c.b.a.test'\nmethods = ['GET']"], ""),
        (&[git, "'a.test'\nprotocol = 'tcp'\nports = [22]"], "bypassed 0"),
        (&[git, "'a.test'\nmethods = ['GET']"], ""),
        (&[git, "'a.test'\nprotocol = 'tcp'\nports = [5432]"], ""),
        (&[git, "'a.test'\nports = [443]\nmethods = ['GET', 'POST']"], "bypassed 0"),
        (&[git, "'a.test'\nmethods = ['POST']\npaths = ['/a/**']"], "bypassed 0"),
        (&[git, "'a.test'\nmethods = ['POST']\npaths = ['/api/**']"], ""),
        (&["'a.test'\npaths = ['/a']\ncredential = 'key'", "'a.test'\ncredential = 'key'"], "bypassed 0"),
        (&["'a.test'\npaths = ['/a']\ndeny_json = { a = ['b'] }", "'a.test'"], ""),
        (&["'a.test'\npaths = ['/x/**']\n[fetch]\ndeny = ['a.test/x']"], "shadowed 0"),
        (&["'*.a.test'\ncredential = 'key'"], "wide-credential 0"),
        (&["'*.test'"], "public-suffix 0"),
        (&["'a.test'\nredirects = ['*.co.uk']"], "public-suffix 0"),
        (&["'*.example.co.uk'"], ""),
    ] {
        let policy = rules(tables);
        let findings = policy.findings(&policy.profiles[DEFAULT_PROFILE]);
        let shown =
            |finding: &Finding| format!("{} {}", finding.code, &finding.rule["fetch.allow[".len()..][..1]);
        assert_eq!(
            findings.iter().filter(|finding| finding.is_warning).map(shown).collect::<String>(),
            expected,
            "{tables:?}"
        );
    }
}
