//! Judges one call of a model, and works out the most tokens that it can use.

use outgate_policy::{Endpoint, Meter, Reason, Refusal};

use super::reach::Walk;
use crate::json::{self, Cancelled, Object};

/// The output of a call that states no limit. The providers' models give no more in one response.
const MAX_OUTPUT: u64 = 128_000;
/// The input of a call whose size its body doesn't show. It is the largest context that the providers offer.
const MAX_CONTEXT: u64 = 1_050_000;
/// What a provider adds to the input for a call with tools, and for each image beyond its bytes.
const FOR_TOOLS: u64 = 1_000;
const FOR_AN_IMAGE: u64 = 5_000;
/// The same for gpt-4o-mini, which counts an image many times over.
const FOR_A_MINI_IMAGE: u64 = 50_000;
/// The most answers that one call can ask for.
const MAX_CHOICES: u64 = 128;

/// A call that its rule allows.
#[derive(Debug, Default)]
pub struct Call {
    pub model: Option<String>,
    /// `None` if it uses no tokens.
    pub(super) ceiling: Option<Ceiling>,
    /// The IDs of the responses and items, kept by the provider, that are part of its input too.
    references: Vec<String>,
    pub is_streamed: bool,
    /// Whether the broker has asked for a chunk with the usage, which the client doesn't expect.
    pub adds_usage_chunk: bool,
    /// The names of what was removed from it.
    pub stripped: Vec<String>,
    /// The body that is to be sent, if that is not the one that came.
    pub rewritten: Option<String>,
}

/// The most tokens that a call can use.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Ceiling {
    pub input: u64,
    pub output: u64,
}

impl Call {
    /// Its ceiling with what it refers to. `size_of` gives the tokens of a response or an item that this sandbox was
    /// given. Any other may fill the context.
    pub fn whole_ceiling(&self, size_of: impl Fn(&str) -> Option<u64>) -> Option<Ceiling> {
        let sizes = self.references.iter().map(|id| size_of(id).unwrap_or(MAX_CONTEXT));
        let earlier = sizes.fold(0, u64::saturating_add).min(MAX_CONTEXT);
        self.ceiling.map(|own| Ceiling { input: own.input.saturating_add(earlier), ..own })
    }
}

impl Ceiling {
    pub fn total(self) -> u64 {
        self.input.saturating_add(self.output)
    }
}

/// Judges the body of a request to `endpoint`.
pub fn judge(
    meter: &Meter,
    endpoint: Endpoint,
    body: &[u8],
    cancelled: Cancelled<'_>,
) -> Result<Call, Refusal> {
    judge_object(meter, endpoint, Object::expect(json::text_of(body)?)?, body.len(), cancelled)
}

/// Judges a message on a WebSocket of the Responses API.
pub fn judge_message(meter: &Meter, message: &[u8], cancelled: Cancelled<'_>) -> Result<Call, Refusal> {
    let object = Object::expect(json::text_of(message)?)?;
    // The Realtime API, and some gateways, take the call's fields inside `response`.
    if object.text("type")?.as_deref() != Some("response.create") || object.get("response")?.is_some() {
        let message = "only `response.create`, with the call's fields beside its type, can be metered";
        return Err(Refusal::new(Reason::BodyDenied, message, "send that, or make the call over HTTP"));
    }
    judge_object(meter, Endpoint::Responses, object, message.len(), cancelled)
}

fn judge_object(
    meter: &Meter,
    endpoint: Endpoint,
    mut call: Object<'_>,
    size: usize,
    cancelled: Cancelled<'_>,
) -> Result<Call, Refusal> {
    let model = call.text("model")?.map(String::from);
    check_model(meter, model.as_deref())?;
    let first_output = max_output(endpoint, &call)?;
    let mut models = Vec::from_iter(model.clone());
    let mut output = first_output;
    let mut attempts = 1;
    for Fallback { model, max_tokens } in fallbacks(&call)? {
        check_model(meter, model.as_deref())?;
        models.extend(model);
        output = output.saturating_add(first_output.max(max_tokens));
        attempts += 1;
    }
    let mut walk = Walk::new(meter, cancelled);
    let mut is_changed = walk.call(&mut call, &models)?;

    let is_streamed = call.get("stream")? == Some("true");
    let adds_usage_chunk = endpoint == Endpoint::Completions && is_streamed && ask_for_usage(&mut call)?;
    is_changed |= adds_usage_chunk;

    // A token is never shorter than a byte.
    let for_an_image =
        if models.iter().any(|model| model.contains("4o-mini")) { FOR_A_MINI_IMAGE } else { FOR_AN_IMAGE };
    let seen = size as u64 + for_an_image * walk.images + if walk.has_tools { FOR_TOOLS } else { 0 };
    let input = if walk.has_unseen_input { seen.max(MAX_CONTEXT) } else { seen };
    let ceiling = Ceiling { input: input.saturating_mul(attempts), output };
    Ok(Call {
        model,
        ceiling: (endpoint != Endpoint::Counting).then_some(ceiling),
        references: walk.references,
        is_streamed,
        adds_usage_chunk,
        stripped: walk.stripped,
        rewritten: is_changed.then(|| call.to_string()),
    })
}

pub(super) fn check_model(meter: &Meter, model: Option<&str>) -> Result<(), Refusal> {
    let Some(models) =
        meter.models.as_ref().filter(|models| !model.is_some_and(|model| models.matches(model)))
    else {
        return Ok(());
    };
    let (message, fix) = match model.map(|model| outgate_trace::shorten(model.to_owned())) {
        Some(model) => (
            format!("the rule doesn't allow the model {model:?}"),
            format!("use {models}, or add {model:?} to the rule's models"),
        ),
        None => ("the call doesn't name its model".to_owned(), format!("name one of {models}")),
    };
    Err(Refusal::new(Reason::ModelNotAllowed, message, fix))
}

/// A model that would take over from the first.
struct Fallback {
    /// `None` if the provider chooses it.
    model: Option<String>,
    /// Its own limit on the output, or 0.
    max_tokens: u64,
}

fn fallbacks(call: &Object<'_>) -> Result<Vec<Fallback>, Refusal> {
    let mut fallbacks = Vec::new();
    for key in ["fallbacks", "models"] {
        let Some(value) = call.get(key)? else { continue };
        // Anything but a list leaves the choice to the provider.
        for item in json::list(value)?.unwrap_or(vec!["null"]) {
            fallbacks.push(match Object::parse(item)? {
                Some(fallback) => Fallback {
                    model: fallback.text("model")?.map(String::from),
                    max_tokens: fallback
                        .get("max_tokens")?
                        .map_or(0, |json| json.parse().unwrap_or(MAX_OUTPUT)),
                },
                None => Fallback { model: json::string(item).map(String::from), max_tokens: 0 },
            });
        }
    }
    Ok(fallbacks)
}

/// Chat Completions reports a stream's usage only if asked. Returns whether the call had not asked.
fn ask_for_usage(call: &mut Object<'_>) -> Result<bool, Refusal> {
    let given = call.get("stream_options")?.unwrap_or("{}").to_owned();
    let mut options = Object::expect(&given)?;
    if options.get("include_usage")? == Some("true") {
        return Ok(false);
    }
    options.set("include_usage", "true".to_owned());
    call.set("stream_options", options.to_string());
    Ok(true)
}

fn max_output(endpoint: Endpoint, call: &Object<'_>) -> Result<u64, Refusal> {
    // A server may make anything of a value that isn't a positive whole number.
    let largest = |keys: &[&str], when_odd: u64| {
        let mut largest = None;
        for key in keys {
            let number = |json: &str| json.parse().ok().filter(|number| *number > 0).unwrap_or(when_odd);
            largest = largest.max(call.get(key)?.map(number));
        }
        Ok::<_, Refusal>(largest)
    };
    let limit = |keys| Ok(largest(keys, MAX_OUTPUT)?.unwrap_or(MAX_OUTPUT));
    match endpoint {
        Endpoint::Messages => limit(&["max_tokens"]),
        Endpoint::Responses => limit(&["max_output_tokens"]),
        Endpoint::Completions => {
            let choices = largest(&["n", "best_of"], MAX_CHOICES)?.unwrap_or(1);
            let prompts = call
                .get("prompt")?
                .map(json::list)
                .transpose()?
                .flatten()
                .map_or(1, |list| list.len().max(1));
            Ok(limit(&["max_tokens", "max_completion_tokens"])?
                .saturating_mul(choices)
                .saturating_mul(prompts as u64))
        }
        Endpoint::Embeddings | Endpoint::Counting => Ok(0),
    }
}
