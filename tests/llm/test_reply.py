import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from delphi_agent.llm.errors import ModelError
from delphi_agent.llm.messages import AssistantMessage
from delphi_agent.llm.models import Model
from delphi_agent.llm.reply import MAX_CHARACTERS, Reply

MODEL = Model(id="m", provider="p", api="a")


def new_reply():
    return Reply(MODEL, lambda name, delta: None)


def test_deltas_are_passed_on_at_once_and_never_empty():
    deltas = []
    reply = Reply(MODEL, lambda *delta: deltas.append(delta))
    for feed, delta in [(reply.thinking, "hm"), (reply.text, ""), (reply.text, "\ud83d"), (reply.text, "a")]:
        feed(delta)
    assert deltas == [("thinking_delta", "hm"), ("message_delta", "a")]
    so_far = reply.message("aborted")
    reply.text("b")
    assert (so_far.text, so_far.stop_reason, reply.message().text) == ("a", "aborted", "ab")


@pytest.mark.parametrize(
    "raw", ["[1]", "null", '{"a": ', '{"a": NaN}', '{"a":' * 65 + "1" + "}" * 65, "[" * 5000]
)
def test_arguments_that_cannot_be_used_are_kept_raw(raw):
    reply = new_reply()
    reply.call("f", raw)
    [call] = reply.message().calls
    assert (call.arguments, call.malformed) == ({}, raw)


def test_a_large_call_in_tiny_pieces():
    reply = new_reply()
    call = reply.call("write", '{"content": "')
    for _ in range(100_000):
        reply.extend(call, "ab")
    reply.extend(call, '"}')
    assert reply.message().calls[0].arguments == {"content": "ab" * 100_000}


def test_the_largest_reply_can_be_stored():
    reply = new_reply()
    reply.text("\0" * (MAX_CHARACTERS - 1000))
    with pytest.raises(ModelError, match="longer than the limit"):
        reply.text("\0" * 1000)
    assert len(reply.message("error").model_dump_json()) < 10 << 20


def test_endless_empty_calls_meet_the_limit_too():
    reply = new_reply()
    with pytest.raises(ModelError, match="longer than the limit"):
        [reply.call("") for _ in range(5000)]


odd_text = st.text("a\0é🌍\ud83d ", max_size=4)
odd_arguments = st.one_of(
    odd_text,
    st.sampled_from(
        ['{"a": "\\ud83d"}', '{"a": 1e999}', '{"a": ' + "9" * 30 + "}", '{"a":' * 64 + "1" + "}" * 64]
    ),
    st.dictionaries(odd_text, st.one_of(st.floats(), st.integers(), odd_text), max_size=2),
)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(odd_text, odd_arguments), max_size=4))
def test_whatever_is_fed_survives_storage(parts):
    reply = new_reply()
    for text, arguments in parts:
        for feed in (reply.thinking, reply.sign, reply.redacted_thinking, reply.text):
            feed(text)
        reply.call(text, arguments, id=text)
    message = reply.message(error="\ud83d!")
    assert AssistantMessage.model_validate_json(message.model_dump_json()) == message
    assert len({call.id for call in message.calls} - {""}) == len(parts)


def test_a_replys_calls_share_a_limit_on_json_values():
    reply = new_reply()
    for arguments in [{"text": '\\",[{' * 100_000}, {"rows": [[]] * 30_000}, {"rows": [0] * 50_000}]:
        reply.call("f", arguments)
    assert [call.malformed is None for call in reply.message().calls] == [True, True, False]
