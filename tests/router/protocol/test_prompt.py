"""Rendered prompts share a prefix exactly when they would in an engine's cache."""

import base64
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.protocol.body import JsonBody
from router.protocol.prompt import build_prompt


def render_prompt(dump_options=None, **fields):
    return build_prompt(JsonBody(json.dumps(fields, **dump_options or {}).encode()))


def build_user_message(content):
    return {"role": "user", "content": content}


def build_image_part(size, seed):
    data = base64.b64encode(random.Random(seed).randbytes(size)).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


def test_next_turn_extends_previous_regardless_of_json_formatting():
    tools = [{"name": "f", "parameters": {"b": 1, "a": 2}}]
    first = render_prompt(messages=[build_user_message("héllo")], tools=tools, system="Be brief")
    formatting = {"indent": 2, "sort_keys": True, "ensure_ascii": False}
    parts = [{"type": "text", "text": "héllo", "cache_control": {"type": "ephemeral"}}]
    second = render_prompt(
        formatting,
        system="Be brief",
        tools=tools,
        messages=[build_user_message(parts), build_user_message("more")],
    )
    assert second.text.startswith(first.text)
    assert b"Be brief" in first.text


@pytest.mark.parametrize("size", [1000, 3_000_000])
def test_image_is_rendered_as_hash_regardless_of_size(size):
    first, same, other = (
        render_prompt(messages=[build_user_message([build_image_part(size, seed)])])
        for seed in (1, 1, 2)
    )
    assert first.text == same.text != other.text
    assert first.token_count < 1000


def test_token_estimate_is_quarter_of_bytes_or_number_of_ids():
    assert render_prompt(prompt="é" * 401).token_count == 201
    assert render_prompt(prompt=[5, 60000, 7]).token_count == 3
    assert render_prompt(prompt="word " * 400_000).token_count == pytest.approx(500_000, abs=2)
    assert render_prompt().token_count == 0


def test_many_small_parts_do_not_amplify_memory():
    messages = [build_user_message([{"file": 0}] * 100)] * 500
    assert len(render_prompt(messages=messages).text) <= len(json.dumps(messages))


@pytest.mark.parametrize("ensure_ascii", [True, False])
@pytest.mark.parametrize("text", ["漢字", "да", "a\n", "😀"])
def test_token_estimate_is_consistent_across_sizes(text, ensure_ascii):
    for count in (85_000, 90_000, 900_000):
        rendered = render_prompt(
            {"ensure_ascii": ensure_ascii}, messages=[build_user_message(text * count)]
        )
        assert rendered.token_count == pytest.approx(len(text.encode()) * count / 4, rel=0.01)


def test_long_base64_like_text_is_not_treated_as_media():
    assert render_prompt(prompt="ACGT" * 400_000).token_count == pytest.approx(400_000, abs=2)


@pytest.mark.parametrize("size", [300_000, 3_000_000])
def test_image_is_detected_in_every_position(size):
    url = build_image_part(size, 1)["image_url"]["url"]
    source = {"type": "image", "source": {"type": "base64", "data": url.partition(",")[2]}}
    for fields in (
        {"input": [{"type": "function_call_output", "output": [{"image_url": url}]}]},
        {"input": [{"type": "computer_call_output", "output": {"image_url": url}}]},
        {"messages": [build_user_message([{"type": "tool_result", "content": [source]}])]},
        {"messages": [[build_user_message([build_image_part(size, 1)])]]},
        {"documents": {"content": [build_image_part(size, 1)]}},
        {"text_2": [{"content": [build_image_part(size, 1)]}]},
    ):
        body = json.dumps(fields).encode()
        for encoded in (body, body.replace(b"/", b"\\/")):
            assert 512 <= build_prompt(JsonBody(encoded)).token_count < 600


def test_data_url_quoted_in_large_text_counts_as_text():
    text = json.dumps(build_image_part(1_000_000, 1))
    assert render_prompt(prompt=text).token_count == pytest.approx(len(text) / 4, rel=0.01)


def test_claude_code_billing_header_is_excluded_from_prompt():
    def render_turn(number):
        header = f"x-anthropic-billing-header: cch={number}"
        system = [{"type": "text", "text": text} for text in (header, "Be brief")]
        return render_prompt(
            system=system,
            messages=[{"role": "system", "content": header}, build_user_message("Hi")],
        )

    assert (
        render_turn(1).text
        == render_turn(2).text
        == render_prompt(system="Be brief", messages=[build_user_message("Hi")]).text
    )


@pytest.mark.parametrize("count", [100, 4000])
def test_small_images_count_full_tokens_with_bounded_text(count):
    messages = [build_user_message([{"image_url": "a"}] * count)]
    rendered = render_prompt(messages=messages)
    assert rendered.token_count >= 512 * count
    assert len(rendered.text) < 40_000 + len(json.dumps(messages))


JSON_KEYS = st.sampled_from(["role", "content", "type", "text", "source", "tool_calls", "output"])
JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.text(st.characters(), max_size=3) | st.just("text"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(JSON_KEYS, inner, max_size=4),
)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.sampled_from(["messages", "input", "tools", "system"]), JSON_VALUES)
def test_any_json_structure_renders_without_error(name, value):
    rendered = render_prompt(**{name: value})
    assert bool(rendered.text) == bool(rendered.token_count)


def test_rendered_text_is_utf_8_and_preserves_lone_surrogates():
    call = {"role": "assistant", "content": None, "tool_calls": [{"b": "→", "a": 1}]}
    rendered = render_prompt(messages=[build_user_message("é\n\ud83d"), call])
    assert rendered.text.decode(errors="surrogatepass") == (
        "<|im_start|>user\né\n\ud83d<|im_end|>\n"
        '<|im_start|>assistant\n[{"a":1,"b":"→"}]<|im_end|>\n'
    )
