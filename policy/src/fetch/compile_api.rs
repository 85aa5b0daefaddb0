//! Checks a rule's `meter`, `mcp` and `graphql`, and the keys that go with them.

use super::api::{ApiRule, GraphqlRule, McpRule, Meter, NamePatterns, OnReach, Provider};
use super::compile::span;
use super::table::{List, RuleTable};
use crate::Diagnostic;
use crate::file::{Spanned, Text, value};

/// Where a rule with `graphql` and no `paths` applies. On any other path, a query could be the body of a REST call.
pub(super) const GRAPHQL_PATHS: [&str; 2] = ["/graphql", "/api/graphql"];

value!(NamePattern(String), |text| {
    let is_name = !text.is_empty() && !text.contains(|c: char| c.is_control() || c == ',');
    let advice = "list each name by itself, with * for any characters, as in [\"search\", \"read_*\"]";
    is_name.then(|| text.to_owned()).ok_or(format!("{text:?} is not one name\n{advice}"))
});

/// Takes those keys out of `table`.
pub(super) fn api_rule(table: &mut RuleTable) -> Result<Option<ApiRule>, Diagnostic> {
    let kinds = [span(&table.meter), span(&table.mcp), span(&table.graphql)];
    if let Some(second) = kinds.into_iter().flatten().nth(1) {
        let message = "a rule has one of `meter`, `mcp` and `graphql`";
        return Err(Diagnostic::error(second, message, "give each a rule of its own, with its `paths`"));
    }
    let Some(provider) = table.meter.take() else {
        check_no_key_of_a_meter(table)?;
        let mcp = table.mcp.take().map(Spanned::into_inner);
        let mcp =
            mcp.map(|mcp| ApiRule::Mcp(McpRule { tools: names(mcp.tools), methods: names(mcp.methods) }));
        let graphql = table.graphql.take().map(Spanned::into_inner);
        return Ok(
            mcp.or(graphql.map(|table| ApiRule::Graphql(GraphqlRule { mutations: names(table.mutations) })))
        );
    };
    if let Some(models) = table.models.as_ref().filter(|models| models.get_ref().is_empty()) {
        return Err(Diagnostic::error(
            models.span(),
            "this list is empty",
            "list the models, or remove the key",
        ));
    }
    let listed = |list: List<Text<NamePattern>>| list.map(|list| names(list.into_inner()));
    Ok(Some(ApiRule::Meter(Meter {
        provider: provider.into_inner(),
        models: listed(table.models.take()),
        on_reach: table.provider_reach.take().map_or(OnReach::Refuse, Spanned::into_inner),
        allowed_reach: listed(table.allow_provider_reach.take()).unwrap_or_default(),
    })))
}

fn check_no_key_of_a_meter(table: &RuleTable) -> Result<(), Diagnostic> {
    let keys = [
        ("models", span(&table.models)),
        ("max_tokens", span(&table.max_tokens)),
        ("provider_reach", span(&table.provider_reach)),
        ("allow_provider_reach", span(&table.allow_provider_reach)),
    ];
    let Some((key, span)) = keys.into_iter().find_map(|(key, span)| Some((key, span?))) else {
        return Ok(());
    };
    let fix = "add meter = \"anthropic\" or meter = \"openai\", for the API that the host speaks";
    Err(Diagnostic::error(span, format!("`{key}` needs a meter to read the requests"), fix))
}

/// Whether the messages on a WebSocket under this rule can be judged.
pub(super) fn meters_websocket(table: &RuleTable) -> bool {
    table.deny_json.is_none()
        && table.meter.as_ref().is_some_and(|meter| *meter.get_ref() == Provider::OpenAi)
}

fn names(list: Vec<Text<NamePattern>>) -> NamePatterns {
    NamePatterns(list.into_iter().map(|name| name.0.0).collect())
}
