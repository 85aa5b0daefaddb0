//! Rules that judge an API's calls, and credentials that are made, renewed or signed with.

mod clients;
mod logins;
mod mcp;
mod metering;
mod renewal;

use outgate_fixtures::{Reply, Response};
use serde_json::{Value, json};

use crate::support::*;

const JSON: &str = "Content-Type: application/json\r\n";
const RULE: &str = "[[fetch.allow]]\nhost = 'ok.test'\n";

fn post(up: &Up, path: &str, body: &Value) -> Response {
    up.send("POST", &format!("https://ok.test{path}"), JSON, body.to_string())
}

fn json_reply(body: &Value) -> Reply {
    Reply::ok(body.to_string()).with("content-type", "application/json")
}

fn json_of(response: &Response) -> Value {
    serde_json::from_str(&response.text()).unwrap()
}

/// The `detail` of each allowed event of one kind.
fn details(world: &World, kind: &str) -> Vec<Value> {
    let events =
        world.events(FETCH).into_iter().filter(|event| event["event"] == kind && event["outcome"] == "allow");
    events.map(|mut event| event["detail"].take()).collect()
}

#[test]
fn each_mutation_is_an_event_and_a_graphql_rule_admits_nothing_else() {
    let world = World::new();
    world.origin.serve("/graphql", json_reply(&json!({ "data": {} })));
    let up = world.up(&format!("{RULE}graphql = {{ mutations = ['addComment'] }}"));
    let document = |text: &str| {
        up.send("POST", "https://ok.test/graphql", "Content-Type: application/graphql\r\n", text)
    };
    assert_eq!(document("mutation { a: addComment b: addComment }").status, 200);
    let refused = document("mutation { drop }");
    assert_eq!(json_of(&refused)["errors"][0]["extensions"]["code"], "operation-not-allowed");
    let persisted =
        post(&up, "/graphql", &json!({ "extensions": { "persistedQuery": { "sha256Hash": "0" } } }));
    assert_eq!(json_of(&persisted)["errors"][0]["message"], "PersistedQueryNotFound");
    assert_eq!(post(&up, "/repos/a/forks", &json!({ "query": "{ a }" })).reason(), "path-not-allowed");
    let form = "Content-Type: application/x-www-form-urlencoded\r\n";
    assert_eq!(
        up.send("POST", "https://ok.test/graphql", form, "query=mutation{drop}").reason(),
        "body-unreadable"
    );
    assert_eq!(world.origin.requests().len(), 1);
    assert_eq!(
        Vec::from_iter(details(&world, "fetch.call").iter().map(|call| &call["mutation"])),
        ["addComment"; 2]
    );
}

#[test]
fn a_wider_rule_takes_no_call_in_another_spelling() {
    let world = World::new();
    let judged = "meter = 'openai'\n[[fetch.allow]]\nhost = 'ok.test'\npaths = ['/graphql']\ngraphql = {}";
    let up = world.up(&format!("{RULE}{RULE}paths = ['/v1/**']\n{judged}"));
    for (method, path) in [
        ("POST", "/v1/chat/%63ompletions"),
        ("POST", "/v1/responses/"),
        ("POST", "/V1/responses"),
        ("post", "/v1/responses"),
        ("GET", "/GraphQL/?query=mutation%7Bdrop%7D"),
    ] {
        let body = if method == "GET" { "" } else { "{}" };
        assert_eq!(
            up.send(method, &format!("https://ok.test{path}"), JSON, body).reason(),
            "path-ambiguous",
            "{method} {path}"
        );
    }
    assert_eq!(up.send("PUT", "https://ok.test/graphql", JSON, "{}").reason(), "path-ambiguous");
    assert_eq!(up.send("PUT", "https://ok.test/v1/responses", JSON, "{}").reason(), "path-ambiguous");
    assert_eq!(post(&up, "/v1/files", &json!({})).status, 404);
    assert_eq!(world.origin.requests().len(), 1);
}

#[test]
fn explain_and_lint_know_each_guard() {
    let world = World::new();
    world.write("key", "a-made-up-key");
    world.set_policy(&format!(
        "credentials.key = {{ from_file = 'key', query = 'api_key' }}
        {RULE}meter = 'openai'\nmodels = ['small-*']\nmax_requests = 5\nallow_provider_reach = ['web_search']\n{RULE}
        [[fetch.allow]]\nhost = 'a.ok.test'\nmcp = {{ tools = ['*'] }}\ncredential = 'key'\ncredential_over_http = true
        [[fetch.allow]]\nhost = 'b.ok.test'\nmeter = 'anthropic'\nmax_tokens = 7"
    ));
    let explain = |words: &str| world.outgate(&format!("policy explain {words}"));
    explain("https://ok.test/v1/responses --method POST")
        .exits(0)
        .says("only these models (small-*)")
        .says("at most 5 requests");
    explain("https://a.ok.test/mcp").exits(0).says("only these MCP tools (*)");
    explain("https://a.ok.test/mcp?q=outgate-placeholder").exits(1).says("placeholder-misplaced");
    explain("https://b.ok.test/v1/messages --method POST").exits(0).says("at most 7 tokens");
    explain("https://b.ok.test/v1/messages/batches --method POST").exits(1).says("calls that can be metered");
    let lint = world.outgate("policy lint").out;
    for code in [
        "no-token-cap",
        "provider-reach",
        "unjudged-calls",
        "any-call",
        "mcp-any-path",
        "credential-over-http",
    ] {
        assert!(lint.contains(code), "{code}: {lint}");
    }
}

#[test]
fn explain_and_lint_know_how_a_credential_is_made() {
    let world = World::new();
    world.set_policy(
        "[credentials]\nid.from_env = 'A'\nmade.from_command = ['pass', 'show', 'a']
        cloud.oauth = { token_url = 'https://login.test/t', client_id = 'c', refresh_token = 'id' }
        store.aws = { access_key = 'id', secret_key = 'id', region = 'r', service = 's3' }
        [fetch]\nallow = [{ host = 'a.test', credential = 'made', graphql = { mutations = ['add'] } },
            { host = 'b.test', credential = 'cloud' }, { host = 'c.test', credential = 'store', paths = ['/b/**'] }]",
    );
    let explain = |url: &str| world.outgate(&format!("policy explain {url}"));
    explain("https://a.test/graphql?query=mutation%7Badd%7D").exits(0).says("made by a command");
    explain("https://a.test/graphql?query=mutation%7Bdrop%7D").exits(1).says("operation-not-allowed");
    explain("https://b.test/").exits(0).says("a token from https://login.test/t");
    explain("https://c.test/b/a").exits(0).says("a signature for s3 in r");
    world
        .outgate("policy lint")
        .exits(1)
        .says("host-command")
        .says("refresh-token-not-kept")
        .says("wide-signature");
}

#[test]
fn a_key_that_would_have_no_effect_is_an_error() {
    let world = World::new();
    let aws = "credentials.id.from_env = 'A'\ncredentials.a.aws = { access_key = 'id', secret_key = 'id', region = 'r', service = 's3' }";
    let oauth = |keys: &str| {
        format!("credentials.id.from_env = 'A'\ncredentials.a.oauth = {{ client_id = 'c', {keys} }}")
    };
    for (policy, error) in [
        (format!("{RULE}max_tokens = 5"), "`max_tokens` needs a meter"),
        (format!("{RULE}meter = 'openai'\ngraphql = {{}}"), "one of `meter`, `mcp` and `graphql`"),
        (format!("{RULE}meter = 'openai'\ninspect = false"), "so `meter` can't apply"),
        (format!("{RULE}mcp.tools = []\nwebsocket = true"), "so `mcp` can't apply"),
        (format!("{RULE}mcp.tools = ['a, b']"), "is not one name"),
        (format!("{RULE}credential_over_http = true"), "has no credential"),
        ("credentials.a.from_command = 'pass show a'".to_owned(), "a command is a list of words"),
        ("credentials.a = { from_env = 'A', refresh = '1m' }".to_owned(), "`refresh` is for"),
        (
            "credentials.a = { from_env = 'A', query = 'a', header = 'b' }".to_owned(),
            "takes the place of a header",
        ),
        (
            format!("{aws}\npackages.registries.npm = {{ url = 'https://npm.test/', credential = 'a' }}"),
            "only a fetch rule",
        ),
        (oauth("token_url = 'http://ok.test/t', client_secret = 'id'"), "sent unencrypted"),
        (oauth("token_url = 'https://ok.test/t', client_secret = 'a'"), "itself made from others"),
    ] {
        world.set_policy(&policy);
        world.outgate("policy check").exits(2).says(error);
    }
}
