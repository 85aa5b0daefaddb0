//! Thousands of sandboxes on one `up`, and one that floods it.

use std::net::UdpSocket;
use std::ops::Range;

use super::*;

const ROLES: [&str; 5] = ["control", "dns-resolver", "pkg-broker", FETCH, "upload-broker"];
const TWO_PROFILES: &str =
    "[[fetch.allow]]\nhost = 'ok.test'\n[[profiles.odd.fetch.allow]]\nhost = 'a.ok.test'\n";

fn on_four_threads(numbers: Range<u32>, work: impl Fn(u32) + Sync) {
    std::thread::scope(|scope| {
        for first in 0..4 {
            let numbers = numbers.clone();
            let work = &work;
            scope.spawn(move || numbers.skip(first).step_by(4).for_each(work));
        }
    });
}

fn open(up: &Up, number: u32) {
    let profile = if number % 2 == 1 { "odd" } else { "default" };
    up.ask(
        "POST /v1/sandboxes",
        json!({ "id": format!("s{number}"), "profile": profile, "addresses": [address_of(number)] }),
    );
}

/// Of all six processes: a count that the kernel keeps in that file of `/proc`.
fn total(up: &Up, file: &str, key: &str) -> u64 {
    let read = |pid: u32| {
        let text = std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
        text.lines()
            .find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse::<u64>().ok())
            .unwrap()
    };
    ROLES.map(|role| up.pid(role)).into_iter().chain([up.process.child.id()]).map(read).sum()
}

/// The reads and writes that opening, `why` and closing take, and their bytes. Unlike times, these hardly vary.
fn cost(up: &Up, numbers: Range<u32>) -> [u64; 4] {
    let counts = || ["syscr:", "syscw:", "rchar:", "wchar:"].map(|key| total(up, "io", key));
    let before = counts();
    for number in numbers {
        open(up, number);
        up.from(number).get("http://no.test/");
        assert_eq!(
            up.ask(&format!("GET /v1/sandboxes/s{number}/why"), Value::Null)["refusals"][0]["count"],
            1
        );
        up.ask(&format!("POST /v1/sandboxes/s{number}/close"), Value::Null);
    }
    let after = counts();
    std::array::from_fn(|index| after[index] - before[index])
}

fn await_signatures(world: &World, id: &str) {
    eventually("the signatures", || {
        (world.outgate(&format!("trace verify {id} --json")).rows()[0]["unsigned"] == 0).then_some(())
    });
}

#[test]
#[ignore = "needs root, to read the brokers' counters, and takes a minute"]
fn ten_thousand_sandboxes_each_get_their_own_verdicts_and_cost_the_next_nothing() {
    let world = World::new();
    let up = world.appliance(TWO_PROFILES);
    on_four_threads(1..101, |number| open(&up, number));
    await_signatures(&world, "s100");
    let with_few = cost(&up, 20_000..20_100);
    let memory = total(&up, "status", "RssAnon:");

    on_four_threads(101..10_001, |number| open(&up, number));
    let each = (total(&up, "status", "RssAnon:") - memory) / 9_900;
    on_four_threads(1..10_001, |number| {
        let mut connection = up.from(number).open("fetch");
        let mut ask = |host: &str| {
            connection.request("GET", host, &format!("http://{host}/{number}"), b"").unwrap().status
        };
        assert_eq!([ask("ok.test"), ask("a.ok.test")], if number % 2 == 1 { [403, 404] } else { [404, 403] });
    });
    for number in 9_997..10_001 {
        await_signatures(&world, &format!("s{number}"));
    }
    let with_many = cost(&up, 21_000..21_100);
    println!(
        "reads, writes and their bytes for 100: {with_few:?} among 100, {with_many:?} among 10,000; {each} KiB each"
    );
    assert!(with_few.iter().zip(with_many).all(|(few, many)| many <= few * 3 / 2));
    assert_eq!(up.metric("outgate_sandboxes_open"), Some(10_000));
    let descriptors = |role: &str| entries(format!("/proc/{}/fd", up.pid(role))).len();
    eventually("the descriptors to go", || ROLES.iter().all(|role| descriptors(role) < 100).then_some(()));

    assert_eq!(world.outgate("stop --all").exits(0).out.lines().count(), 10_200);
    assert_eq!(up.from(5_000).get("http://ok.test/").reason(), "sandbox-stopped");
    up.stop();
    let evidence = outgate_trace::Evidence::new(&world.path("state"));
    let key = world.read("state/keys/trace.pub").parse().unwrap();
    on_four_threads(1..10_001, |number| {
        let id = format!("s{number}");
        let found = evidence.verify(&id.parse().unwrap(), &key, outgate_trace::Expected::Sealed);
        assert_eq!(found.status, outgate_trace::Status::Sealed, "{found:?}");
        let own = |event: &&Value| event["target"].as_str().unwrap().ends_with(&format!("/{number}"));
        let events = world.events_of(&id, FETCH);
        assert_eq!((events.iter().filter(own).count(), events.len()), (3, 3 + usize::from(number == 5_000)));
    });

    let up = world.appliance(TWO_PROFILES);
    world.outgate("resume --all").exits(0);
    assert_eq!([9_999, 10_000].map(|number| up.from(number).get("http://ok.test/").status), [403, 200]);
    up.stop();
    assert!(!world.read("up.log").contains("restarting"));
}

#[test]
fn a_flood_meets_its_own_limits_while_the_neighbour_is_served() {
    let world = World::new();
    let limits =
        "[limits]\nmax_connections = 20\n[trace]\nmax_bytes = '200KiB'\n[upload]\nmax_total = '100KiB'\n";
    let up = world.appliance(&format!("[fetch]\nmax_bytes_out = '100KiB'\n{ALLOW_OK}{limits}{REGISTRIES}"));
    world.open(1, "box");
    world.open(2, "neighbour");
    let neighbour_is_served = || {
        assert_eq!((up.from(2).get("http://ok.test/").status, up.look_up("ok.test")), (200, 0));
        assert_eq!([up.package("/cargo/config.json").status, up.put("/a", b"x").status], [200, 201]);
    };

    let brokers = ["fetch", "packages", "upload", "dns"];
    let held: Vec<_> = brokers.iter().flat_map(|broker| (0..100).map(|_| up.from(1).open(broker))).collect();
    for role in ROLES[1..].iter() {
        world.await_count(role, "too-many-connections", 80);
    }
    neighbour_is_served();
    drop(held);

    std::thread::scope(|scope| {
        let up = &up;
        let reasons = move |count: usize, request: &(dyn Fn() -> outgate_fixtures::Response + Sync)| {
            up.from(1);
            (0..count).map(|_| request().reason().to_owned()).collect::<std::collections::BTreeSet<_>>()
        };
        let floods = [
            scope.spawn(move || reasons(400, &|| up.fetch("POST", "http://ok.test/", &[0; 4096]))),
            scope.spawn(move || reasons(400, &|| up.put("/a", &[0; 4096]))),
            scope.spawn(move || reasons(400, &|| up.package("/cargo/config.json"))),
        ];
        let packet =
            outgate_fixtures::query("ok.test", hickory_proto::rr::RecordType::A).unwrap().to_vec().unwrap();
        let socket = UdpSocket::bind((address_of(1), 0)).unwrap();
        for _ in 0..20 {
            for _ in 0..500 {
                drop(socket.send_to(&packet, up.address("dns")));
            }
            neighbour_is_served();
        }
        let [fetch, upload, packages] = floods.map(|flood| flood.join().unwrap());
        assert!(
            fetch.contains("budget-exhausted")
                && upload.contains("total-too-large")
                && packages.contains("trace-full")
        );
    });
    world.event("dns-resolver", "trace-full");
    neighbour_is_served();
    let counts = &world.close("neighbour")["counts"];
    assert!(counts.as_object().unwrap().values().all(|count| count == 0), "{counts}");
    assert!(world.close("box")["counts"]["budgets_exhausted"].as_u64().unwrap() > 320);
}
