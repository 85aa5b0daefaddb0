//! MCP over HTTP: judges a client's JSON-RPC messages, and hides from a server's what the rule doesn't allow.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use outgate_policy::{McpRule, Reason, Refusal, name_matches};
use outgate_trace::shorten;
use serde_json::{Value, json};

use crate::Edit;
use crate::json::{self, Object, unreadable};

/// The methods that any session needs. The tasks are those that an allowed call has started.
const SESSION_METHODS: &[&str] = &[
    "initialize",
    "logging/setLevel",
    "notifications/*",
    "ping",
    "server/discover",
    "subscriptions/listen",
    "tasks/cancel",
    "tasks/get",
    "tasks/result",
    "tasks/update",
    "tools/list",
];
/// The methods whose answers say what the server offers.
const LISTING_METHODS: [&str; 3] = ["initialize", "server/discover", "tools/list"];
/// Each capability of a server, with the method that a client would try on seeing it.
const CAPABILITIES: [(&str, &str); 3] =
    [("completions", "completion/complete"), ("prompts", "prompts/list"), ("resources", "resources/list")];
const MESSAGE_KEYS: [&str; 6] = ["jsonrpc", "id", "method", "params", "result", "error"];
const MAX_BATCH: usize = 100;
/// JSON-RPC's code for a server's own errors.
const SERVER_ERROR: i32 = -32000;

/// The messages of one request's body.
pub struct Messages {
    is_batch: bool,
    messages: Vec<Message>,
}

/// One message. It has no method if it answers a request of the server's.
pub struct Message {
    id: Option<Value>,
    pub method: Option<String>,
    pub tool: Option<String>,
    pub arguments_bytes: usize,
}

impl Messages {
    pub fn read(body: &[u8]) -> Result<Self, Refusal> {
        let text = json::text_of(body)?;
        let batch = json::list(text)?;
        let is_batch = batch.is_some();
        let items = batch.unwrap_or(vec![text]);
        if !(1..=MAX_BATCH).contains(&items.len()) {
            return Err(unreadable(
                "is an empty batch, or a very long one",
                &format!("send 1 to {MAX_BATCH} messages"),
            ));
        }
        Ok(Self { is_batch, messages: items.into_iter().map(Message::read).collect::<Result<_, _>>()? })
    }

    /// Refuses them all if one isn't allowed.
    pub fn judge(&self, rule: &McpRule) -> Result<(), Refusal> {
        self.messages.iter().try_for_each(|message| message.judge(rule))
    }

    /// Refuses an `Mcp-Method` or an `Mcp-Name` that differs from the body, since a gateway may route by those.
    pub fn check_header(&self, name: &str, value: &[u8]) -> Result<(), Refusal> {
        let encoded = value.strip_prefix(b"=?base64?").and_then(|rest| rest.strip_suffix(b"?="));
        let decoded = encoded.and_then(|text| STANDARD.decode(text).ok());
        let value = decoded.as_deref().unwrap_or(value);
        let agrees = |message: &Message| match name {
            "mcp-method" => message.method.as_ref().is_some_and(|method| method.as_bytes() == value),
            "mcp-name" => message.tool.as_ref().is_none_or(|tool| tool.as_bytes() == value),
            _ => true,
        };
        if self.messages.iter().all(agrees) {
            return Ok(());
        }
        Err(Refusal::new(
            Reason::ToolNotAllowed,
            format!("the {name} header differs from the body"),
            "send the same in both",
        ))
    }

    /// Those that act on the server: all but what any session needs.
    pub fn calls(&self) -> impl Iterator<Item = &Message> {
        self.messages
            .iter()
            .filter(|message| message.method.as_deref().is_some_and(|method| !is_of_a_session(method)))
    }

    /// Whether the answer can name what the rule hides.
    pub fn asks_for_a_listing(&self) -> bool {
        self.messages
            .iter()
            .flat_map(|message| message.method.as_deref())
            .any(|method| LISTING_METHODS.contains(&method))
    }

    /// An error for each request among them, with `message` as its text. `None` if none of them expects an answer.
    pub fn errors(&self, refusal: &Refusal, message: &str) -> Option<Value> {
        let error =
            json!({ "code": SERVER_ERROR, "message": message, "data": { "reason": refusal.reason.code() } });
        let ids =
            self.messages.iter().filter(|message| message.method.is_some()).flat_map(|message| &message.id);
        let mut errors = Vec::from_iter(ids.map(|id| json!({ "jsonrpc": "2.0", "id": id, "error": error })));
        if self.is_batch && !errors.is_empty() { Some(errors.into()) } else { errors.pop() }
    }
}

impl Message {
    fn read(json: &str) -> Result<Self, Refusal> {
        const MAX_ID_BYTES: usize = 1024;
        let message = Object::expect(json)?;
        let method = message.text("method")?.map(String::from);
        let has_only_its_keys = message.0.iter().all(|(key, _)| MESSAGE_KEYS.contains(&&**key));
        let is_answer = message.0.iter().any(|(key, _)| key == "result" || key == "error");
        if !has_only_its_keys
            || message.text("jsonrpc")?.as_deref() != Some("2.0")
            || method.is_some() == is_answer
        {
            return Err(unreadable("is not a JSON-RPC 2.0 message", "send only MCP under this rule"));
        }
        let id = message
            .get("id")?
            .filter(|id| id.len() <= MAX_ID_BYTES)
            .and_then(|id| serde_json::from_str(id).ok());
        let mut read = Self { id, method, tool: None, arguments_bytes: 0 };
        if read.method.as_deref() == Some("tools/call") {
            let parameters = Object::expect(message.get("params")?.unwrap_or("{}"))?;
            read.tool = Some(parameters.text("name")?.unwrap_or_default().into_owned());
            read.arguments_bytes = parameters.get("arguments")?.map_or(0, str::len);
        }
        Ok(read)
    }

    fn judge(&self, rule: &McpRule) -> Result<(), Refusal> {
        let (what, name, key) = match (&self.method, &self.tool) {
            (_, Some(tool)) if !rule.tools.matches(tool) => ("tool", tool, "tools"),
            (Some(method), None) if !is_of_a_session(method) && !rule.methods.matches(method) => {
                ("method", method, "methods")
            }
            _ => return Ok(()),
        };
        let message = format!("the rule doesn't allow the MCP {what} {:?}", shorten(name.clone()));
        Err(Refusal::new(
            Reason::ToolNotAllowed,
            message,
            format!("add {:?} to the rule's mcp.{key}", shorten(name.clone())),
        ))
    }
}

fn is_of_a_session(method: &str) -> bool {
    SESSION_METHODS.iter().any(|pattern| name_matches(pattern, method))
}

/// Removes from a server's message, or from a batch of them, the tools and capabilities that the rule doesn't allow.
pub fn hide(rule: &McpRule, document: &[u8]) -> Edit {
    let edited = || {
        let text = json::text_of(document).ok()?;
        let Some(batch) = json::list(text).ok()? else { return hide_in(rule, text) };
        let edited =
            batch.iter().map(|message| hide_in(rule, message).unwrap_or_else(|| (*message).to_owned()));
        Some(format!("[{}]", Vec::from_iter(edited).join(",")))
    };
    edited().map_or(Edit::Keep, Edit::Replace)
}

/// `None` if there is nothing to hide.
fn hide_in(rule: &McpRule, message: &str) -> Option<String> {
    let mut message = Object::parse(message).ok()??;
    let given = message.get("result").ok()??.to_owned();
    let mut result = Object::parse(&given).ok()??;
    if let Some(tools) = result.get("tools").ok()? {
        let name = |tool: &str| Some(Object::parse(tool).ok()??.text("name").ok()??.into_owned());
        let mut tools = json::list(tools).ok()??;
        tools.retain(|tool| name(tool).is_some_and(|name| rule.tools.matches(&name)));
        result.set("tools", format!("[{}]", tools.join(",")));
    } else {
        let given = result.get("capabilities").ok()??.to_owned();
        let mut capabilities = Object::parse(&given).ok()??;
        for (name, method) in CAPABILITIES {
            let family = method.split('/').next().unwrap_or_default();
            if !rule.methods.matches(method)
                && !rule.methods.patterns().iter().any(|known| known.starts_with(family))
            {
                capabilities.remove(name);
            }
        }
        result.set("capabilities", capabilities.to_string());
    }
    message.set("result", result.to_string());
    Some(message.to_string())
}
