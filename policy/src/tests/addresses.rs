use std::net::{Ipv4Addr, SocketAddr};

use proptest::prelude::*;

use super::*;

fn vet_with(rule_keys: &str, own: &OwnAddresses, host: &str, port: u16) -> &'static str {
    let policy =
        policy(&format!("[fetch]\ndeny = ['9.9.9.9']\n[[fetch.allow]]\nhost = 'ok.test'\n{rule_keys}"));
    let profile = &policy.profiles[DEFAULT_PROFILE];
    let ip =
        Host::parse(host).and_then(|host| host.address()).unwrap_or_else(|| panic!("{host} is no address"));
    let vetted = Guard::for_rule(profile, &profile.rules[0], own).vet(SocketAddr::new(ip, port));
    vetted.map_or_else(|refusal| refusal.reason.code(), |_| "allow")
}

fn vet(rule_keys: &str, host: &str) -> &'static str {
    vet_with(rule_keys, &OwnAddresses::default(), host, 443)
}

const OPEN_ALL: &str = "addresses = ['0.0.0.0/0', '::/0']";

#[test]
fn public_addresses_pass_in_every_spelling() {
    for host in ["8.8.8.8", "172.32.0.1", "100.128.0.1", "2606:4700::1", "::ffff:8.8.8.8", "64:ff9b::808:808"]
    {
        assert_eq!(vet("", host), "allow", "{host}");
    }
}

#[test]
fn non_public_addresses_need_a_range() {
    let hosts = "10.1.2.3 100.64.0.1 127.9.9.9 172.31.255.255 192.0.0.1 192.0.2.1 192.88.99.1 192.168.0.1 \
        198.19.0.1 198.51.100.1 203.0.113.1 240.0.0.1 ::1 fc00::1 fd12::1 fec0::1 100::1 2001:db8::1 3fff::1 \
        2001:2::1 ::ffff:10.0.0.1 64:ff9b::a00:1 64:ff9b:1::a00:1 2002:7f00:1:: ::10.0.0.1 2600::5efe:10.0.0.1 \
        0x7f000001 0x7f.1 0177.0.0.1 2130706433 127.1 127.0.0.1.";
    for host in hosts.split_whitespace() {
        assert_eq!(vet("", host), "address-not-allowed", "{host}");
        assert_eq!(vet(OPEN_ALL, host), "allow", "{host}");
    }
    assert_eq!(vet("addresses = ['10.0.0.0/24']", "10.0.1.1"), "address-not-allowed");
    assert_eq!(vet("addresses = ['10.0.0.0/24']", "64:ff9b::a00:1"), "allow");
}

#[test]
fn no_range_opens_link_local_or_metadata_addresses() {
    let hosts = "169.254.169.254 169.254.170.2 100.100.100.200 168.63.129.16 192.0.0.192 0.0.0.0 0 :: 224.0.0.1 \
        255.255.255.255 fe80::1 ff02::1 fd00:ec2::254 fd20:ce::254 ::ffff:169.254.169.254 64:ff9b::a9fe:a9fe \
        2002:a9fe:a9fe:: 2001:0:808:808::5601:5601 0xa9fea9fe 0251.0376.0251.0376 2852039166";
    for host in hosts.split_whitespace() {
        assert_eq!(vet(OPEN_ALL, host), "address-forbidden", "{host}");
    }
}

#[test]
fn a_denied_address_is_denied_under_any_name() {
    assert_eq!(vet("", "9.9.9.9"), "host-denied");
    assert_eq!(vet("", "64:ff9b::909:909"), "host-denied");
}

#[test]
fn the_brokers_own_addresses_stay_closed() {
    let listeners = vec!["127.0.0.1:3128".parse().unwrap(), "0.0.0.0:3900".parse().unwrap()];
    let own = OwnAddresses { listeners, interfaces: vec!["10.0.0.5".parse().unwrap()] };
    for (host, port) in
        [("127.0.0.1", 3128), ("::ffff:127.0.0.1", 3128), ("127.0.0.9", 3900), ("10.0.0.5", 3900)]
    {
        assert_eq!(vet_with(OPEN_ALL, &own, host, port), "own-address", "{host}:{port}");
    }
    for (host, port) in [("127.0.0.1", 8080), ("127.0.0.9", 3128), ("10.0.0.6", 3900)] {
        assert_eq!(vet_with(OPEN_ALL, &own, host, port), "allow", "{host}:{port}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn every_spelling_of_an_address_gets_its_verdict(
        first in prop::sample::select(vec![0u8, 8, 10, 100, 127, 169, 172, 192, 198, 224]),
        rest: [u8; 3],
    ) {
        let ip = Ipv4Addr::new(first, rest[0], rest[1], rest[2]);
        let number = u32::from(ip);
let expected = vet("", &ip.to_string());
        let halves = format!("{:x}:{:x}", number >> 16, number & 0xffff);
        let spellings = [
            format!("{number}"), format!("{number:#x}"), format!("0{number:o}"),
            format!("::ffff:{ip}"), format!("64:ff9b::{halves}"), format!("2002:{halves}::1"),
        ];
        for spelling in spellings {
            prop_assert_eq!(vet("", &spelling), expected, "{}", spelling);
        }
    }
}

#[test]
fn a_rule_for_every_host_takes_no_inner_route_that_is_there_for_something_else() {
    let through_any_rule = |tables: &str, address: &str| {
        let routes = format!("[upstream.connect_to]\n'inner.corp.test:443' = '{address}:443'");
        let policy = policy(&format!("[[fetch.allow]]\nhost = '*'\n{tables}\n{routes}"));
        let profile = &policy.profiles[DEFAULT_PROFILE];
        let destination = Destination::parse("inner.corp.test:443", None).unwrap();
        let own = OwnAddresses::default();
        let vetted = Guard::for_rule(profile, &profile.rules[0], &own).without_lookup(&policy, &destination);
        vetted.unwrap().map_or_else(|refusal| refusal.reason.code(), |_| "allow")
    };
    for other_use in [
        "[[profiles.grading.fetch.allow]]\nhost = 'inner.corp.test'",
        "[[profiles.grading.fetch.allow]]\nhost = '*.corp.test'",
        "[[profiles.grading.fetch.allow]]\nhost = 'ok.test'\nredirects = ['inner.corp.test']",
        "[profiles.grading.packages.registries.npm]\nurl = 'https://inner.corp.test/'",
        "[fetch]\nmay_allow = ['inner.corp.test']",
        "[approvals]\nwebhook = 'https://inner.corp.test/'\nwebhook_credential = 'hook'\n[credentials.hook]\nfrom_env = 'HOOK'",
    ] {
        assert_eq!(through_any_rule(other_use, "10.0.0.5"), "address-not-allowed", "{other_use}");
        assert_eq!(through_any_rule(other_use, "8.8.8.8"), "allow", "{other_use}");
    }
    assert_eq!(through_any_rule("[[fetch.allow]]\nhost = 'inner.corp.test'", "10.0.0.5"), "allow");
    assert_eq!(through_any_rule("", "10.0.0.5"), "allow");
}
