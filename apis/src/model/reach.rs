//! Finds whatever in a call has the provider's own servers fetch, search, connect or run code.
//!
//! It walks the whole call, since the providers keep adding places where a tool or a URL can stand. A tool passes
//! only if it is known to be run by the client, so a new one of the provider's is refused until it is listed.

use outgate_policy::{Meter, OnReach, Provider, Reason, Refusal, name_matches};
use outgate_trace::shorten;

use super::call::check_model;
use crate::json::{self, Cancelled, Object, could_be, unreadable};

/// The types of the tools that the client runs, and of those that only search the call's own tools.
const CLIENT_TOOLS: &[&str] = &[
    "apply_patch",
    "bash_*",
    "browser_toolset_*",
    "computer",
    "computer_*",
    "custom",
    "function",
    "local_shell",
    "memory_*",
    "namespace",
    "text_editor_*",
    "tool_search",
    "tool_search_tool_*",
];
/// The types of the provider's tools that are looked for outside a list of tools too.
const PROVIDER_TOOLS: &[&str] = &[
    "code_execution_2*",
    "code_interpreter",
    "file_search",
    "image_generation",
    "mcp",
    "mcp_toolset",
    "web_fetch",
    "web_fetch_2*",
    "web_search",
    "web_search_2*",
    "web_search_preview*",
];
/// Fields that do the same as such a tool, at these providers or at those that copy their APIs.
const FIELDS: &[&str] = &[
    "container",
    "data_sources",
    "enable_search",
    "mcp_servers",
    "plugins",
    "search_parameters",
    "web_search_options",
];
/// Models that search the web by themselves.
const SEARCHING_MODELS: &[&str] = &["*-search-*", "*-search", "*deep-research*", "*:online"];
/// Fields whose URL the provider fetches, unless it holds its own data.
const URL_FIELDS: &[&str] = &["audio_url", "file_url", "image_url", "server_url", "video_url"];
/// Fields whose values are the user's own data or schemas, which the provider doesn't act on.
const OPAQUE_FIELDS: &[&str] = &[
    "arguments",
    "input_examples",
    "input_schema",
    "json_schema",
    "metadata",
    "output_schema",
    "parameters",
    "schema",
];
/// Real calls nest about half as deep, outside those fields.
const MAX_DEPTH: usize = 24;
const MAX_NOTED: usize = 20;

/// A call with more counts as one that fills the context.
const MAX_REFERENCES: usize = 4096;

/// One walk through a call, with what it has found.
pub(super) struct Walk<'a> {
    meter: &'a Meter,
    cancelled: Cancelled<'a>,
    pub(super) stripped: Vec<String>,
    /// Whether the input has a part of unknown size: a stored file or conversation, a compressed document, or what a provider's tool finds.
    pub(super) has_unseen_input: bool,
    /// The IDs of the earlier responses, and items of them, that it refers to.
    pub(super) references: Vec<String>,
    pub(super) images: u64,
    pub(super) has_tools: bool,
}

/// What becomes of a value.
enum Outcome {
    Kept,
    Changed(String),
    Removed,
}

/// Where a value stands.
#[derive(Clone, Copy)]
struct Place {
    depth: usize,
    /// Whether the API takes a tool's definition here.
    holds_tools: bool,
    is_in_list: bool,
}

impl<'a> Walk<'a> {
    pub(super) fn new(meter: &'a Meter, cancelled: Cancelled<'a>) -> Self {
        Self {
            meter,
            cancelled,
            stripped: Vec::new(),
            has_unseen_input: false,
            references: Vec::new(),
            images: 0,
            has_tools: false,
        }
    }

    fn refer_to(&mut self, id: &str) {
        match json::string(id).filter(|_| self.references.len() < MAX_REFERENCES) {
            Some(id) => self.references.push(id.into()),
            None => self.has_unseen_input = true,
        }
    }

    /// Returns whether it removed anything from `call`. `models` are all that could answer it.
    pub(super) fn call(&mut self, call: &mut Object<'_>, models: &[String]) -> Result<bool, Refusal> {
        if models.iter().any(|model| matches_any(SEARCHING_MODELS, model)) {
            self.found("search_model", false)?;
        }
        // A stored prompt brings its own tools. In the older Completions, a prompt is only text.
        if call.get("prompt")?.is_some_and(|prompt| prompt.starts_with('{')) {
            self.found("prompt", false)?;
        }
        call.get("previous_response_id")?.into_iter().for_each(|id| self.refer_to(id));
        for key in ["conversation", "resumption", "thread"] {
            self.has_unseen_input |= call.get(key)?.is_some();
        }
        let had_tools = call.get("tools")?.is_some_and(json::is_set);
        let is_changed = self.members(call, 0, false)?;
        // The providers refuse a choice among no tools.
        if had_tools && call.get("tools")? == Some("[]") {
            for key in ["tools", "tool_choice", "parallel_tool_calls"] {
                call.remove(key);
            }
        }
        Ok(is_changed)
    }

    /// Returns whether it changed any of them.
    fn members(&mut self, object: &mut Object<'_>, depth: usize, is_tool_use: bool) -> Result<bool, Refusal> {
        let mut is_changed = false;
        let mut kept = Vec::with_capacity(object.0.len());
        for (key, value) in std::mem::take(&mut object.0) {
            let outcome = match is_tool_use && key == "input" {
                true => Outcome::Kept,
                false => self.member(&key, &value, depth)?,
            };
            is_changed |= !matches!(outcome, Outcome::Kept);
            match outcome {
                Outcome::Kept => kept.push((key, value)),
                Outcome::Changed(json) => kept.push((key, json.into())),
                Outcome::Removed => {}
            }
        }
        object.0 = kept;
        Ok(is_changed)
    }

    fn member(&mut self, key: &str, value: &str, depth: usize) -> Result<Outcome, Refusal> {
        let among = |known: &[&'static str]| known.iter().copied().find(|known| could_be(key, known));
        if !json::is_set(value) || OPAQUE_FIELDS.contains(&key) {
            return Ok(Outcome::Kept);
        }
        // Below the top, a response's own blocks name their container when they come back as history.
        if let Some(field) = among(FIELDS).filter(|field| depth == 0 || *field != "container") {
            return self.found(field, true);
        }
        if among(URL_FIELDS).is_some() && !is_inline(value)? {
            return self.found("url", false);
        }
        if among(&["file_id", "file_data"]).is_some() {
            // Some gateways fetch a URL that stands here.
            if json::string(value).is_some_and(|text| text.contains("://")) {
                return self.found("url", false);
            }
            self.has_unseen_input = true;
        }
        // It only picks among the tools, and is void for one that is gone.
        if key == "tool_choice" && depth == 0 {
            return Ok(Outcome::Kept);
        }
        let holds_tools = among(&["tools", "definition"]).is_some();
        self.has_tools |= holds_tools;
        self.value(value, Place { depth: depth + 1, holds_tools, is_in_list: false })
    }

    fn value(&mut self, value: &str, place: Place) -> Result<Outcome, Refusal> {
        if place.depth > MAX_DEPTH || (self.cancelled)() {
            return Err(unreadable(
                &format!("nests deeper than {MAX_DEPTH} levels"),
                "send what the API's own client would",
            ));
        }
        if let Some(object) = Object::inner(value)? {
            return self.object(object, place);
        }
        let Some(items) = json::inner_list(value)? else { return Ok(Outcome::Kept) };
        let mut is_changed = false;
        let mut kept = Vec::with_capacity(items.len());
        for item in items {
            let outcome = self.value(item, Place { depth: place.depth + 1, is_in_list: true, ..place })?;
            is_changed |= !matches!(outcome, Outcome::Kept);
            match outcome {
                Outcome::Kept => kept.push(std::borrow::Cow::Borrowed(item)),
                Outcome::Changed(json) => kept.push(json.into()),
                Outcome::Removed => {}
            }
        }
        Ok(if is_changed { Outcome::Changed(format!("[{}]", kept.join(","))) } else { Outcome::Kept })
    }

    fn object(&mut self, mut object: Object<'_>, place: Place) -> Result<Outcome, Refusal> {
        let mut kind = object.text("type")?.map(|kind| kind.trim().to_lowercase()).unwrap_or_default();
        // Gateways pass on tools such as `{"googleSearch": {}}`, which have neither a type nor a name.
        if kind.is_empty() && place.holds_tools && object.get("name")?.or(object.get("function")?).is_none() {
            kind = "untyped_tool".to_owned();
        }
        let is_providers = match kind.as_str() {
            "" => false,
            "shell" if place.holds_tools => !is_local_shell(&object)?,
            kind if place.holds_tools => !matches_any(CLIENT_TOOLS, kind),
            kind => matches_any(PROVIDER_TOOLS, kind),
        };
        if is_providers {
            let outcome = self.found(&kind, place.is_in_list)?;
            if let (Outcome::Kept, Some(model)) = (&outcome, object.text("model")?) {
                check_model(self.meter, Some(&model))?;
            }
            return Ok(outcome);
        }
        match kind.as_str() {
            "url" => return self.found("url", false),
            "computer_screenshot" | "image" | "image_url" | "input_image" => self.images += 1,
            "item_reference" => self.refer_to(object.get("id")?.unwrap_or_default()),
            "" if place.is_in_list && object.get("id")?.is_some() && object.get("role")?.is_none() => {
                self.refer_to(object.get("id")?.unwrap_or_default())
            }
            "base64" if object.text("media_type")?.is_none_or(|media| !media.starts_with("image/")) => {
                self.has_unseen_input = true;
            }
            _ => {}
        }
        let is_tool_use = self.meter.provider == Provider::Anthropic && kind.ends_with("tool_use");
        let is_changed = self.members(&mut object, place.depth, is_tool_use)?;
        Ok(if is_changed { Outcome::Changed(object.to_string()) } else { Outcome::Kept })
    }

    /// Decides on something that the provider would act on. Content can't be stripped, since that would change the question.
    fn found(&mut self, name: &str, can_be_stripped: bool) -> Result<Outcome, Refusal> {
        if self.meter.allowed_reach.matches(name) {
            self.has_unseen_input = true;
            return Ok(Outcome::Kept);
        }
        let name = shorten(name.to_owned());
        if can_be_stripped && self.meter.on_reach == OnReach::Strip {
            if self.stripped.len() < MAX_NOTED && !self.stripped.contains(&name) {
                self.stripped.push(name);
            }
            return Ok(Outcome::Removed);
        }
        let message =
            format!("the call has {name:?}, with which the provider's servers would act for the sandbox");
        let instead = if can_be_stripped {
            "set provider_reach = \"strip\" in the rule"
        } else {
            "send the content itself"
        };
        let fix = format!("{instead}, or add {name:?} to the rule's allow_provider_reach");
        Err(Refusal::new(Reason::BodyDenied, message, fix))
    }
}

fn matches_any(patterns: &[&str], name: &str) -> bool {
    patterns.iter().any(|pattern| name_matches(pattern, name))
}

/// Whether a URL, given by itself or as an object's `url`, holds its own data.
fn is_inline(value: &str) -> Result<bool, Refusal> {
    let is_data = |json: &str| json.starts_with("\"data:");
    Ok(match Object::parse(value)? {
        Some(object) => object.get("url")?.is_some_and(is_data),
        None => is_data(value),
    })
}

/// OpenAI's shell runs on the client unless it names a container.
fn is_local_shell(tool: &Object<'_>) -> Result<bool, Refusal> {
    let Some(environment) = tool.get("environment")? else { return Ok(true) };
    Ok(Object::expect(environment)?.text("type")?.as_deref() == Some("local"))
}
