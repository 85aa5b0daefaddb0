"""Calls the models with the official SDKs, and prints the totals that they report for each provider."""

import json

import anthropic
import openai

ASK = [{"role": "user", "content": "hello"}]
totals = {name: {"input": 0, "output": 0, "cached": 0} for name in ["anthropic", "openai"]}


def count(name, *numbers):
    for key, number in zip(totals[name], numbers, strict=True):
        totals[name][key] += number


def refused(error, reason, call):
    try:
        call()
    except error as raised:
        assert reason in str(raised), raised
    else:
        raise AssertionError(f"no {reason}")


def count_message(usage):
    count("anthropic", usage.input_tokens + usage.cache_creation_input_tokens, usage.output_tokens, usage.cache_read_input_tokens)


def count_chat(usage):
    count("openai", usage.prompt_tokens, usage.completion_tokens, usage.prompt_tokens_details.cached_tokens)


def count_response(usage):
    count("openai", usage.input_tokens, usage.output_tokens, usage.input_tokens_details.cached_tokens)


claude = anthropic.Anthropic(base_url="https://anthropic.test")
ask = {"model": "small-1", "max_tokens": 100, "messages": ASK}
denied = anthropic.PermissionDeniedError
refused(denied, "model-not-allowed", lambda: claude.messages.create(**ask | {"model": "large"}))
refused(denied, "web_search", lambda: claude.messages.create(**ask, tools=[{"type": "web_search_20250305", "name": "web_search"}]))
count_message(claude.messages.create(**ask).usage)
with claude.messages.stream(**ask) as stream:
    count_message(stream.get_final_message().usage)
refused(denied, "tokens-exhausted", lambda: claude.messages.create(**ask))

client = openai.OpenAI(base_url="https://openai.test/v1")
chat = {"model": "small-1", "messages": ASK}
count_chat(client.chat.completions.create(**chat).usage)
count_chat(list(client.chat.completions.create(**chat, stream=True, stream_options={"include_usage": True}))[-1].usage)
ask = {"model": "small-1", "input": "hello", "tools": [{"type": "web_search"}, {"type": "function", "name": "f"}]}
count_response(client.responses.create(**ask).usage)
count_response(list(client.responses.create(**ask, stream=True))[-1].response.usage)
with client.responses.connect() as socket:
    for _ in range(2):
        socket.response.create(**ask)
        count_response(next(event for event in socket if event.type == "response.completed").response.usage)
    socket.response.create(**ask)
    assert socket.recv().error.code == "requests-exhausted"
refused(openai.PermissionDeniedError, "requests-exhausted", lambda: client.responses.create(**ask))
print(json.dumps(totals))
