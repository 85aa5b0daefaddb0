//! Real clients inside `outgate run`, through inspection and with no setting of their own.

use std::process::Command;

use crate::support::*;

const POLICY: &str = "
    [credentials]
    web = { from_file = '../web-token' }
    git = { from_file = '../git-token', username = 'agent' }
    [[fetch.allow]]
    host = 'web.test'
    methods = ['GET', 'POST']
    paths = ['/hello', '/download', '/early', '/page', '/held', '/release', '/favicon.ico']
    credential = 'web'
    redirects = ['cdn.test']
    [[fetch.allow]]
    host = 'rpc.test'
    paths = ['/test.Echo/*']
    [[fetch.allow]]
    host = 'socket.test'
    paths = ['/live']
    websocket = true
    [[fetch.allow]]
    host = 'git.test'
    git = { repositories = ['team/app'], push = ['agent/*'], max_pack = '3MB' }
    credential = 'git'
    [[fetch.allow]]
    host = 'git.test'
    git = { repositories = ['team/docs'] }
    credential = 'git'
";

fn origin(world: &World, program: &str, source: &str) -> Process {
    let mut command = Command::new(program);
    command.args([if program == "node" { "-e" } else { "-c" }, source]).current_dir(world.root());
    Process::start(command)
}

/// With the origins, which last as long as the second value.
fn world() -> (World, [Process; 2]) {
    let mut world = World::new();
    make_certificates(&world, &["web", "cdn", "git", "rpc", "socket"]);
    let mut web = origin(&world, "node", include_str!("programs/origin.js"));
    let mut others = origin(&world, "/usr/bin/python3", include_str!("programs/origins.py"));
    let web_port = web.line();
    let rpc_port = others.line();
    let socket_port = others.line();
    for (host, port) in [
        ("web", &web_port),
        ("cdn", &web_port),
        ("git", &web_port),
        ("rpc", &rpc_port),
        ("socket", &socket_port),
    ] {
        world.routes += &format!("'{host}.test:443' = '127.0.0.1:{port}'\n");
    }
    world.write("../web-token", "the-real-web-token");
    world.write("../git-token", "the-real-git-token");
    world.set_policy(POLICY);
    (world, [web, others])
}

#[track_caller]
fn assert_all_inspected(world: &World) {
    let events = world.events(FETCH);
    let tunnels: Vec<_> = events
        .iter()
        .filter(|event| event["event"] == "fetch.tunnel" && event["outcome"] == "allow")
        .collect();
    let is_inspected = |tunnel: &&serde_json::Value| {
        events.iter().any(|end| end["request"] == tunnel["request"] && end["reason"] == "inspected")
    };
    assert!(!tunnels.is_empty() && tunnels.iter().all(is_inspected), "{events:#?}");
}

#[test]
#[ignore = "needs namespaces, curl, wget, node, go, java, openssl, and Python's requests, grpc and websockets"]
fn web_clients_grpc_and_websocket_work() {
    let (world, _origins) = world();
    world.write("client.py", include_str!("programs/client.py"));
    world.write("client.go", include_str!("programs/client.go"));
    world.write("Client.java", include_str!("programs/Client.java"));
    let script = r#"
        for flags in --http1.1 --http2 --ipv6 '-x socks5h://fetch.outgate.internal:3128'; do echo "curl $flags $(curl -sSf $flags https://web.test/hello)"; done
        echo "followed $(curl -sSfL https://web.test/download)"
        head -c 20000000 /dev/zero > /tmp/large
        echo early $(for try in 1 2 3 4 5 6 7 8; do curl -sS -o /dev/null -w '%{http_code} ' --data-binary @/tmp/large https://web.test/early || true; done)
        echo "wget $(wget -nv -O- https://web.test/hello)"
        node -e 'fetch("https://web.test/hello").then(response => response.text()).then(text => console.log("node", text))'
        java Client.java; go run client.go; /usr/bin/python3 client.py"#;
    let expected = "curl --http1.1 signed HTTP/1.1\ncurl --http2 signed HTTP/2.0\ncurl --ipv6 signed HTTP/2.0
        curl -x socks5h://fetch.outgate.internal:3128 signed HTTP/2.0\nfollowed unsigned HTTP/2.0\nwget signed HTTP/1.1
        node signed HTTP/1.1\njava signed HTTP/2.0\ngo signed HTTP/2.0\nrequests signed HTTP/1.1\nredirected unsigned HTTP/1.1
        strict signed HTTP/1.1\ngrpc ONE\ngrpc TWO\ngrpc [] OK in-trailers\ngrpc PERMISSION_DENIED Outgate: path-not-allowed
        early 413 413 413 413 413 413 413 413\njava continued signed HTTP/2.0\njava refused 403\nwebsocket ping-echoed";
    expected.lines().map(str::trim).fold(User::ordinary(&world).run(script).exits(0), Ran::says);
    assert_all_inspected(&world);
    let refusals = world.outgate("trace why box --json").rows();
    assert_eq!(
        refusals.iter().map(|row| &row["target"]).collect::<Vec<_>>(),
        ["https://web.test/other", "https://rpc.test/test.Admin/Drop"],
        "{refusals:#?}"
    );
}

#[test]
#[ignore = "needs namespaces, chromium, node, openssl, and Python's grpc and websockets"]
fn headless_chromium_loads_a_page_that_fetches_and_opens_a_websocket() {
    let (world, _origins) = world();
    world.write("../home/.pki/nssdb/cert9.db", "the user's own");
    let flags = "--headless --no-sandbox --disable-gpu --no-first-run --disable-background-networking --disable-component-update";
    let ran =
        User::ordinary(&world).run(&format!("timeout 100 chromium {flags} --dump-dom https://web.test/page"));
    ran.exits(0).says("chromium signed HTTP/2.0 ping-echoed");
    assert_all_inspected(&world);
    assert_eq!(world.read("../home/.pki/nssdb/cert9.db"), "the user's own");
}

#[test]
#[ignore = "needs namespaces, git, node, openssl, and Python's grpc and websockets"]
fn git_clones_and_pushes_and_prints_why_it_may_not() {
    let (world, _origins) = world();
    let identity = "export GIT_AUTHOR_NAME=a GIT_AUTHOR_EMAIL=a@a.test GIT_COMMITTER_NAME=a GIT_COMMITTER_EMAIL=a@a.test";
    shell(
        world.root(),
        &format!(
            "{identity}; git init -qb main seed; cd seed; echo seeded > file; git add .; git commit -qm one
            for name in app docs other; do git clone -q --bare . ../forge/team/$name.git; done"
        ),
    );
    let script = r#"
        must_fail() { if "$@"; then echo "succeeded: $*"; exit 1; fi; }
        grow() { head -c $1 /dev/urandom > large; git add .; git commit -qm $1; }
        git clone --depth 1 https://git.test/team/app.git; git -c http.version=HTTP/1.1 clone https://git.test/team/docs; cd app; cat file
        grow 1000; git push origin HEAD:agent/small
        # Over HTTP/2, Debian 12's libcurl now and then asks git for more of a pack that has all been sent, and waits for ever.
        grow 2000000; timeout 60 git push origin HEAD:agent/large || [ $? = 124 ]
        git -c http.version=HTTP/1.1 push origin HEAD:agent/again
        must_fail git clone https://git.test/team/other.git
        must_fail git push https://git.test/team/docs HEAD:agent/x
        must_fail git push origin HEAD:agent/also HEAD:main
        must_fail git push origin :agent/small
        grow 9000000; must_fail git push origin HEAD:agent/huge; must_fail git -c http.version=HTTP/1.1 push origin HEAD:agent/huge-again"#;
    let expected = "seeded
        remote: Outgate: repository-not-allowed: the repository team/other is not allowed
        remote: Outgate: push-not-allowed: team/docs may be fetched, but not pushed to
        HEAD -> main (Outgate: ref-not-allowed: refs/heads/main may not be pushed; push to refs/heads/agent/*
        agent/small (Outgate: delete-not-allowed
        HEAD -> agent/huge (Outgate: pack-too-large: the pack is over 3 MB
        HEAD -> agent/huge-again (Outgate: pack-too-large";
    let user = User::ordinary(&world);
    expected.lines().map(str::trim).fold(user.run(&format!("{identity}{script}")).exits(0), Ran::says);
    let mut branches: Vec<_> = entries(world.root().join("forge/team/app.git/refs/heads/agent"));
    branches.sort();
    assert_eq!(
        branches.iter().map(|path| path.file_name().unwrap()).collect::<Vec<_>>(),
        ["again", "large", "small"]
    );
    assert!(
        !world.root().join("forge/team/app.git/refs/heads/main").exists(),
        "main is still as it was packed"
    );
    assert_all_inspected(&world);
}

#[test]
#[ignore = "needs namespaces, root, ssh, sshd and curl"]
fn ssh_reaches_a_host_with_a_plain_tcp_rule_and_no_other() {
    let mut world = World::new();
    shell(
        world.root(),
        "mkdir -p /run/sshd; ssh-keygen -qt ed25519 -N '' -f host; ssh-keygen -qt ed25519 -N '' -f project/key",
    );
    let port = std::net::TcpListener::bind("127.4.0.4:0").unwrap().local_addr().unwrap().port();
    let root = world.root().display();
    let options = format!(
        "ListenAddress=127.4.0.4:{port} HostKey={root}/host AuthorizedKeysFile={root}/project/key.pub StrictModes=no PidFile=none UsePAM=yes"
    );
    let mut sshd = Command::new("/usr/sbin/sshd");
    sshd.args(["-D", "-e", "-f", "/dev/null"])
        .args(options.split(' ').map(|option| format!("-o{option}")))
        .current_dir(world.root());
    let _sshd = Process::start(sshd);
    eventually("sshd", || outgate_fixtures::Connection::open(([127, 4, 0, 4], port).into()).ok());
    world.routes = format!("'ok.test:22' = '127.4.0.4:{port}'\n'a.ok.test:22' = '127.4.0.4:{port}'\n");
    world.set_policy(&format!(
        "{ALLOW_OK}protocol = 'tcp'\nports = [22]\n{ALLOW_OK}[[fetch.allow]]\nhost = 'a.ok.test'"
    ));
    let script = "ssh='ssh -F /dev/null -i key -o BatchMode=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null'
        $ssh ok.test echo over ssh; $ssh -6 ok.test echo over IPv6; curl -sS https://ok.test/; ! $ssh a.ok.test true";
    User::root(&world)
        .run(script)
        .exits(0)
        .says("over ssh\nover IPv6\nhello")
        .says("port 22: Connection refused");
    let events = world.events(FETCH);
    let plain = events.iter().filter(|event| event["detail"]["protocol"] == "tcp");
    assert_eq!(
        Vec::from_iter(plain.map(|event| &event["reason"])),
        ["allowed", "allowed", "no-route", "no-route"]
    );
}

#[test]
#[ignore = "needs namespaces, musl-gcc and curl"]
fn a_musl_program_with_ndots_5_resolves_inside_run() {
    let world = World::new();
    world.set_policy(&format!("{ALLOW_OK}methods = ['GET']"));
    world.write(
        "resolv.conf",
        "nameserver 127.0.0.53\nsearch a.svc.cluster.local svc.cluster.local cluster.local\noptions ndots:5\n",
    );
    world.write("find.c", "#include <netdb.h>\nint main(int n, char **v) { struct addrinfo *a; return getaddrinfo(v[1], 0, 0, &a) != 0; }");
    // `run` gives the sandbox a resolv.conf with no search list, so the program is pointed at a pod's.
    shell(
        &world.path(""),
        "musl-gcc -static -o find find.c; sed -i 's|/etc/resolv.conf|.////resolv.conf|' find",
    );
    User::ordinary(&world).run("./find ok.test; ! ./find no.test").exits(0);
    let reasons: Vec<_> = world
        .events("dns-resolver")
        .iter()
        .map(|event| event["reason"].as_str().unwrap().to_owned())
        .collect();
    assert_eq!(reasons[..8], [vec!["search-suffix"; 6], vec!["steered"; 2]].concat());
}
