//! GraphQL over HTTP: finds the mutations that a request would run, and refuses those that the rule doesn't name.

use std::collections::{BTreeSet, HashMap};

use apollo_parser::Parser;
use apollo_parser::cst::{Definition, Name, OperationDefinition, Selection, SelectionSet};
use outgate_policy::{GraphqlRule, Reason, Refusal};
use outgate_trace::{sha256_hex, shorten};
use serde_json::{Value, json};

use crate::json::{self, Cancelled, Object, could_be};

const MAX_DOCUMENT_BYTES: usize = 1 << 20;
const MAX_TOKENS: usize = 200_000;
const MAX_DEPTH: usize = 100;
const MAX_BATCH: usize = 100;
/// The most mutations in one request, since each is an event.
const MAX_MUTATIONS: usize = 1000;
/// The keys of a request. Any other could name a document that the server has stored.
const REQUEST_KEYS: [&str; 4] = ["query", "operationName", "variables", "extensions"];
/// A URL may have other parameters, such as a key, so there the known names of such documents are refused.
const STORED_DOCUMENT_KEYS: [&str; 8] =
    ["id", "doc_id", "document_id", "hash", "operation_id", "persisted_query", "query_id", "sha256_hash"];
/// The message on which Apollo's clients send a persisted query again, with its text.
const NOT_FOUND: &str = "PersistedQueryNotFound";
const ONLY_A_HASH: &str = "the request has only a persisted query's hash, so what it would run can't be read";

/// A request's body, by its content type.
pub enum Body<'a> {
    None,
    Json(&'a [u8]),
    /// `application/graphql`.
    Document(&'a [u8]),
}

/// What one operation's request says, in the URL or in the body.
#[derive(Default)]
struct Parameters {
    documents: Vec<String>,
    operation_names: Vec<String>,
    hashes: Vec<String>,
}

/// Returns the name of each mutation that the request calls. Servers differ in whether the URL or the body
/// comes first, so both are judged.
pub fn judge(
    rule: &GraphqlRule,
    query: &str,
    body: &Body<'_>,
    cancelled: Cancelled<'_>,
) -> Result<Vec<String>, Refusal> {
    let batch = match body {
        Body::Json(bytes) => {
            let text = json::text_of(bytes)?;
            json::list(text)?.unwrap_or(vec![text])
        }
        _ => vec!["{}"],
    };
    if !(1..=MAX_BATCH).contains(&batch.len()) {
        return Err(unreadable(&format!("is not a batch of 1 to {MAX_BATCH} operations")));
    }
    let mut mutations = Vec::new();
    for item in batch {
        let mut parameters = Parameters::default();
        parameters.add_url(query)?;
        parameters.add_json(item)?;
        if let Body::Document(bytes) = body {
            parameters.documents.push(json::text_of(bytes)?.to_owned());
        }
        parameters.check_text_is_there()?;
        for document in &parameters.documents {
            mutations.extend(mutations_in(document, &parameters.operation_names)?);
        }
        if mutations.len() > MAX_MUTATIONS || cancelled() {
            return Err(unreadable(&format!("has over {MAX_MUTATIONS} mutations")));
        }
    }
    match mutations.iter().find(|name| !rule.mutations.matches(name)) {
        Some(name) => {
            let message = format!("the rule doesn't allow the mutation {}", shorten(name.clone()));
            Err(Refusal::new(
                Reason::OperationNotAllowed,
                message,
                format!("add {:?} to the rule's graphql.mutations", shorten(name.clone())),
            ))
        }
        None => Ok(mutations),
    }
}

impl Parameters {
    fn add_url(&mut self, query: &str) -> Result<(), Refusal> {
        // Some servers end a parameter at a semicolon too.
        let parts = [query].into_iter().chain(query.split(';').skip(1));
        for (name, value) in parts.flat_map(|part| url::form_urlencoded::parse(part.as_bytes())) {
            let name = name
                .split('[')
                .find(|part| !part.is_empty())
                .unwrap_or_default()
                .trim_end_matches(']')
                .trim();
            if could_be(name, "query") {
                self.documents.push(value.into_owned());
            } else if could_be(name, "operationName") {
                self.operation_names.push(value.into_owned());
            } else if could_be(name, "extensions") {
                self.add_extensions(value.trim())?;
            } else if STORED_DOCUMENT_KEYS.iter().any(|known| could_be(name, known)) {
                return Err(stored(name));
            }
        }
        Ok(())
    }

    fn add_json(&mut self, json: &str) -> Result<(), Refusal> {
        let request = Object::expect(json)?;
        if let Some((key, _)) =
            request.0.iter().find(|(key, value)| value != "null" && !REQUEST_KEYS.contains(&&**key))
        {
            return Err(stored(key));
        }
        self.documents.extend(request.text("query")?.map(String::from));
        self.operation_names.extend(request.text("operationName")?.map(String::from));
        request.get("extensions")?.map_or(Ok(()), |extensions| self.add_extensions(extensions))
    }

    fn add_extensions(&mut self, json: &str) -> Result<(), Refusal> {
        let extensions = Object::expect(json)?;
        if let Some(persisted) = extensions.get("persistedQuery")? {
            self.hashes
                .push(Object::expect(persisted)?.text("sha256Hash")?.unwrap_or_default().to_lowercase());
        }
        let mut others = extensions.0.iter().map(|(key, _)| key).filter(|key| *key != "persistedQuery");
        let named = others.find(|key| STORED_DOCUMENT_KEYS.iter().any(|known| could_be(key, known)));
        named.map_or(Ok(()), |key| Err(stored(key)))
    }

    /// A server that knows a hash may run what it has stored, whatever text comes with it.
    fn check_text_is_there(&self) -> Result<(), Refusal> {
        let is_of_a_document =
            |hash: &String| self.documents.iter().any(|text| sha256_hex(text.as_bytes()) == *hash);
        let message = match (self.documents.is_empty(), self.hashes.is_empty()) {
            (true, true) => "the request has no GraphQL query",
            (true, false) => ONLY_A_HASH,
            _ if self.hashes.iter().all(is_of_a_document) => return Ok(()),
            _ => "the persisted query's hash is not that of the query beside it",
        };
        Err(Refusal::new(Reason::OperationNotAllowed, message, "send the query's text"))
    }
}

/// The root fields of the mutations that `operation_names` select. Unless they all name one operation, that is all of them.
fn mutations_in(document: &str, operation_names: &[String]) -> Result<Vec<String>, Refusal> {
    if document.len() > MAX_DOCUMENT_BYTES {
        return Err(unreadable("has a query of over 1 MiB"));
    }
    let tree = Parser::new(document).token_limit(MAX_TOKENS).recursion_limit(MAX_DEPTH).parse();
    if let Some(error) = tree.errors().next() {
        return Err(unreadable(&match error.is_limit() {
            true => format!("has a query of over {MAX_TOKENS} tokens or {MAX_DEPTH} levels"),
            false => format!("has a query that fails to parse at byte {}", error.index()),
        }));
    }
    let mut operations = Vec::new();
    let mut fragments: HashMap<String, Vec<SelectionSet>> = HashMap::new();
    for definition in tree.document().definitions() {
        match definition {
            Definition::OperationDefinition(operation) => operations.push(operation),
            Definition::FragmentDefinition(fragment) => {
                let name = text(fragment.fragment_name().and_then(|name| name.name()));
                fragments.entry(name).or_default().extend(fragment.selection_set());
            }
            _ => return Err(unreadable("defines types, and not only operations")),
        }
    }
    let is_selected = |operation: &OperationDefinition| {
        let name = text(operation.name());
        !name.is_empty() && !operation_names.is_empty() && operation_names.iter().all(|given| *given == name)
    };
    if operations.iter().any(is_selected) {
        operations.retain(is_selected);
    }
    operations
        .retain(|operation| operation.operation_type().is_some_and(|kind| kind.mutation_token().is_some()));

    let mut unread = Vec::from_iter(operations.iter().filter_map(OperationDefinition::selection_set));
    let mut spread = BTreeSet::new();
    let mut names = Vec::new();
    while let Some(set) = unread.pop() {
        for selection in set.selections() {
            match selection {
                Selection::Field(field) => {
                    names.extend(Some(text(field.name())).filter(|name| name != "__typename"))
                }
                Selection::InlineFragment(fragment) => unread.extend(fragment.selection_set()),
                Selection::FragmentSpread(fragment) => {
                    let name = text(fragment.fragment_name().and_then(|name| name.name()));
                    let sets = fragments
                        .get(&name)
                        .ok_or_else(|| unreadable("uses a fragment that it doesn't define"))?;
                    if spread.insert(name) {
                        unread.extend(sets.iter().cloned());
                    }
                }
            }
        }
    }
    Ok(names)
}

fn text(name: Option<Name>) -> String {
    name.and_then(|name| name.ident_token()).map(|token| token.text().to_owned()).unwrap_or_default()
}

fn unreadable(what: &str) -> Refusal {
    Refusal::new(
        Reason::BodyUnreadable,
        format!("the rule checks GraphQL requests, and this one {what}"),
        "correct the request",
    )
}

fn stored(key: &str) -> Refusal {
    let message = format!(
        "the request has {:?}, which may name a stored query that can't be read",
        shorten(key.to_owned())
    );
    Refusal::new(Reason::OperationNotAllowed, message, "send only query, operationName and variables")
}

/// A refusal as a GraphQL server would write it, with `message` as its text.
pub fn errors(refusal: &Refusal, message: &str) -> Value {
    let code = refusal.reason.code();
    let error = match refusal.message == ONLY_A_HASH {
        true => json!({ "message": NOT_FOUND, "extensions": { "code": "PERSISTED_QUERY_NOT_FOUND" } }),
        false => json!({ "message": message, "extensions": { "code": code } }),
    };
    json!({ "errors": [error], "message": message, "reason": code })
}

#[cfg(test)]
mod tests {
    use outgate_policy::{ApiRule, Policy};

    use super::*;

    fn judged(query: &str, body: &Value) -> Result<Vec<String>, Reason> {
        let policy =
            Policy::parse("version = 1\n[[fetch.allow]]\nhost = 'a.test'\ngraphql.mutations = ['add*']")
                .unwrap();
        let Some(ApiRule::Graphql(rule)) = &policy.profiles["default"].rules[0].api else { unreachable!() };
        let text = body.to_string();
        let body = if body.is_null() { Body::None } else { Body::Json(text.as_bytes()) };
        judge(rule, query, &body, &|| false).map_err(|refusal| refusal.reason)
    }

    #[test]
    fn queries_and_named_mutations_pass() {
        let both = "query Q { drop } mutation M { drop }";
        let hash = json!({ "persistedQuery": { "sha256Hash": sha256_hex(b"{ a }") } });
        for (body, mutations) in [
            (
                json!({ "query": "# mutation { drop }\n{ mutation(a: \"mutation { drop }\") }", "variables": { "query": 1 } }),
                0,
            ),
            (json!({ "query": "subscription { drop }", "operationName": null }), 0),
            (json!({ "query": both, "operationName": "Q" }), 0),
            (json!({ "query": "{ a }", "extensions": hash }), 0),
            (
                json!([{ "query": "mutation { drop: add { drop } __typename ...F } fragment F on M { addMore ...F }" }]),
                2,
            ),
        ] {
            assert_eq!(judged("", &body).map(|names| names.len()), Ok(mutations), "{body}");
        }
        assert_eq!(judged("query=%7Ba%7D&api_key=", &Value::Null), Ok(Vec::new()));
    }

    #[test]
    fn no_other_mutation_gets_through() {
        let query = |text: &str| json!({ "query": text });
        let both = "query Q { a } mutation M { drop }";
        let hash = json!({ "persistedQuery": { "sha256Hash": "00" } });
        for (url, body) in [
            ("", query("mutation { add: drop }")),
            ("", query("mutation { ... on M { ... { drop @skip(if: true) } } }")),
            ("", query("mutation { ...F } fragment F on M { add } fragment F on M { drop }")),
            ("", query("{ a } #\rmutation { drop }")),
            ("", query(both)),
            ("", json!({ "query": both, "operationName": "Other" })),
            ("operationName=M", json!({ "query": both, "operationName": "Q" })),
            ("", json!({ "query": "query Q { a } mutation Q { drop }", "operationName": "Q" })),
            ("", json!([query("{ a }"), query("mutation { drop }")])),
            ("query=mutation%7Bdrop%7D", Value::Null),
            ("a=1;query=mutation{drop}", query("{ a }")),
            ("doc_id=7", query("{ a }")),
            ("", json!({ "query": "{ a }", "documentId": "7" })),
            ("", json!({ "query": "{ a }", "Query": "mutation { drop }" })),
            ("", json!({ "extensions": hash })),
            ("", json!({ "query": "{ a }", "extensions": hash })),
            ("", Value::Null),
        ] {
            assert_eq!(judged(url, &body), Err(Reason::OperationNotAllowed), "{url} {body}");
        }
        let deep = [
            "{ a ".repeat(50_000),
            "{ a(b: ".to_owned() + &"[".repeat(50_000),
            "query($a: ".to_owned() + &"[".repeat(50_000),
        ];
        for text in ["mutation { add", "mutation { ...Missing }", "type A { a: Int }"]
            .into_iter()
            .chain(deep.iter().map(String::as_str))
        {
            assert_eq!(judged("", &query(text)), Err(Reason::BodyUnreadable), "{text:.40}");
        }
    }
}
