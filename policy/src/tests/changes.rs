use super::*;

/// Whether a request to `ok.test` that began under the keys `before` goes on under the keys `after`.
fn goes_on(before: &str, after: &str, address: Option<&str>) -> bool {
    let [old, new] = [before, after].map(|keys| {
        let text = format!("[credentials.key]\nfrom_env = 'K'\n[[fetch.allow]]\nhost = 'ok.test'\n{keys}");
        policy(&text).profiles[DEFAULT_PROFILE].clone()
    });
    let host = Host::parse("ok.test").unwrap();
    let address = address.map(|ip| ip.parse().unwrap());
    new.upholds(&new.rules[0], (&old, &old.rules[0]), &host, address)
}

#[test]
fn a_stream_goes_on_only_under_terms_that_are_no_tighter() {
    let tighter = [
        ("", "max_response = '1MiB'"),
        ("max_request = '2MiB'", "max_request = '1MiB'"),
        ("", "[fetch]\nmax_bytes_out = '1MiB'"),
        ("", "deny_json = { a = ['b'] }"),
        ("addresses = ['10.0.0.0/8']", "addresses = ['10.1.0.0/16']"),
        ("", "[fetch]\ndeny = ['192.0.2.1']"),
    ];
    for (loose, tight) in tighter {
        assert!(!goes_on(loose, tight, None), "{tight}");
        assert!(goes_on(tight, loose, None) && goes_on(tight, tight, None), "{tight}");
    }
    assert!(!goes_on("credential = 'key'", "", None) && !goes_on("", "credential = 'key'", None));
}

#[test]
fn once_it_has_been_dialled_only_its_own_address_counts() {
    let wide = "addresses = ['10.0.0.0/8']";
    let narrow = "addresses = ['10.1.0.0/16']";
    assert!(goes_on(wide, narrow, Some("10.1.0.1")) && !goes_on(wide, narrow, Some("10.2.0.1")));
    let denying = "[fetch]\ndeny = ['192.0.2.1']";
    assert!(goes_on("", denying, Some("192.0.2.2")) && !goes_on("", denying, Some("192.0.2.1")));
}
