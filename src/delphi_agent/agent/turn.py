"""Getting one reply out of a model: making room for it, retrying, and recovering from an overflow."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from delphi_agent.agent import compaction, tokens
from delphi_agent.agent.context import Compaction, Omission
from delphi_agent.agent.host import Host
from delphi_agent.capacity.pacing import in_thread_if_many
from delphi_agent.llm.errors import ModelError
from delphi_agent.llm.messages import Message, UserMessage
from delphi_agent.llm.models import Model
from delphi_agent.llm.provider import Provider, Request
from delphi_agent.llm.reply import Reply
from delphi_agent.protocol import events
from delphi_agent.protocol.runs import FailureType
from delphi_agent.tasks import is_cancellation

T = TypeVar("T")
log = logging.getLogger(__name__)

LONGEST_WAIT = 60


@dataclass
class Agent:
    """A model and the way to ask it. The conversation and the tools belong to the host."""

    model: Model
    provider: Provider
    system: str = ""
    max_turns: int = 200
    fallback: Model | None = None  # replaces `model` when the retries run out
    retry_delays: Sequence[float] = (2, 4, 8)
    cache_scope: str | None = None


class Stop(Exception):
    """Ends a run as failed."""

    def __init__(self, failure_type: FailureType, message: str) -> None:
        super().__init__(message)
        self.failure_type = failure_type


async def next_reply(agent: Agent, host: Host) -> None:
    """Records a reply that did not fail, or raises Stop."""
    if await _size(agent, host) > compaction.threshold(agent.model):
        with suppress(ModelError):  # the request may fit all the same
            await _make_room(agent, host)
    tried: set[str] = set()
    while True:
        try:
            return await _retrying(agent, host, lambda: _attempt(agent, host))
        except ModelError as error:
            first = error.kind not in tried
            tried.add(error.kind)
            if error.kind == "signature" and first:
                await host.record(Omission(thinking=True))
            elif error.kind != "overflow":
                raise Stop("MODEL_ERROR", str(error)) from error
            elif not (first and await _recover(agent, host)):
                raise await _give_up(agent, host, error) from error


async def compact(agent: Agent, host: Host, kept: int) -> bool:
    """Summarises all but the newest `kept` messages. Raises ModelError, and then records nothing."""
    context = host.context
    if kept >= len(context.messages):
        return False

    async def ask(system: str, text: str) -> str:
        question = UserMessage.of(text)
        allowance = tokens.output_allowance(agent.model, tokens.estimate(question))
        request = Request(agent.model, system, [question], (), allowance, False, agent.cache_scope)
        reply = Reply(agent.model, lambda name, delta: None)
        await host.before_model_call()
        await host.stream(agent.provider, request, reply)
        answer = reply.message()
        if answer.stop_reason != "stop" or answer.calls or not answer.text.strip():
            raise ModelError(f"The model gave no whole summary (it stopped with {answer.stop_reason}).")
        return answer.text

    summary = await compaction.summarise(
        lambda system, text: _retrying(agent, host, lambda: ask(system, text)),
        agent.model,
        context.messages[: len(context.messages) - kept],
        context.summary,
    )
    size = await _size(agent, host)
    await host.record(
        Compaction(summary=summary, kept=kept, tokens_before=size, reply_due=context.awaits_reply())
    )
    return True


async def _attempt(agent: Agent, host: Host) -> None:
    """One model call. Its reply is recorded however it ends."""
    await host.before_model_call()
    model = agent.model
    allowance = tokens.output_allowance(model, await _size(agent, host))
    messages = await in_thread_if_many(host.context.messages, lambda: host.context.repaired(model))
    request = Request(model, agent.system, messages, host.offered, allowance, True, agent.cache_scope)
    reply = Reply(model, host.on_delta, host.context.call_ids)
    host.emit(events.MessageStart(role="assistant"))
    try:
        await host.stream(agent.provider, request, reply)
    except ModelError as error:
        await host.record(reply.message("error", str(error)))
        raise
    except (Exception, asyncio.CancelledError) as error:
        if is_cancellation(error):
            await host.record(reply.message("aborted"))
            raise
        log.exception("A provider broke")
        await host.record(reply.message("error", repr(error)))
        raise ModelError(f"The provider {model.api!r} failed with {error!r}") from error
    message = reply.message()
    if message.stop_reason == "length":
        window_full = message.usage.input_tokens >= 0.99 * model.context_window
        if (window_full and not message.content) or (
            allowance < model.max_tokens and _can_shrink(agent, host)
        ):
            cause = "The context left the reply no room."
            await host.record(reply.message("error", cause))
            raise ModelError(cause, "overflow")
    await host.record(message)
    if message.failed:
        raise ModelError(message.error or "The model's reply failed.")


async def _retrying(agent: Agent, host: Host, call: Callable[[], Awaitable[T]]) -> T:
    attempt = 0
    while True:
        try:
            return await call()
        except ModelError as error:
            if error.kind != "retry":
                raise
            if attempt < len(agent.retry_delays) and (error.retry_after or 0) <= LONGEST_WAIT:
                delay = agent.retry_delays[attempt] if error.retry_after is None else error.retry_after
                attempt += 1
            elif agent.fallback:
                agent.model, agent.fallback, attempt, delay = agent.fallback, None, 0, 0
            else:
                raise
            host.emit(
                events.Retrying(
                    attempt=attempt, delay_ms=int(delay * 1000), model_id=agent.model.id, message=str(error)
                )
            )
        await asyncio.sleep(delay)


async def _size(agent: Agent, host: Host) -> int:
    context, overhead = host.context, tokens.overhead(agent.system, host.offered)
    return await in_thread_if_many(context.messages, lambda: tokens.context_tokens(context, overhead))


async def _estimate(messages: Sequence[Message]) -> int:
    return await in_thread_if_many(messages, lambda: sum(map(tokens.estimate, messages)))


def _room(agent: Agent, host: Host) -> int:
    return agent.model.context_window - tokens.overhead(agent.system, host.offered)


def _can_shrink(agent: Agent, host: Host) -> bool:
    messages = host.context.messages
    return compaction.keep_by_tokens(messages, compaction.tail_budget(agent.model)) < len(messages)


async def _make_room(agent: Agent, host: Host, budget: int | None = None) -> bool:
    messages = host.context.messages
    room = _room(agent, host)
    if any(tokens.estimate(prompt) > room for prompt in _unanswered(messages).values()):
        return False  # no summary can make it fit, so the history is spared
    kept = compaction.keep_by_tokens(messages, budget or compaction.tail_budget(agent.model))
    last = host.context.last()
    if last and last.role == "tool" and await _estimate(messages[-kept:]) > room * 0.75:
        kept = 0  # the newest results alone fill the window
    return await compact(agent, host, kept)


async def _recover(agent: Agent, host: Host) -> bool:
    # The provider has just shown that the estimates are too low, so the kept tail is a small part of them.
    quarter = await _estimate(host.context.messages) // 4 + 1
    try:
        return await _make_room(agent, host, min(quarter, compaction.tail_budget(agent.model)))
    except ModelError as error:
        raise Stop("MODEL_ERROR", f"The context is full, and summarising it failed: {error}") from error


async def _give_up(agent: Agent, host: Host, error: ModelError) -> Stop:
    prompts = _unanswered(host.context.messages)
    if not prompts:
        return Stop("CONTEXT_OVERFLOW", str(error))
    sizes = {back: tokens.estimate(prompt) for back, prompt in prompts.items()}
    too_large = [back for back, size in sizes.items() if size > _room(agent, host)]
    for back in sorted(too_large, reverse=True) or [max(sizes, key=sizes.__getitem__)]:
        await host.record(Omission(back=back))
    return Stop("CONTEXT_OVERFLOW", f"The prompt does not fit, and is left out from now on. {error}")


def _unanswered(messages: Sequence[Message]) -> dict[int, UserMessage]:
    """The user messages at the end, by their distance from it."""
    found = {}
    for back, message in enumerate(reversed(messages), 1):
        if message.role == "user":
            found[back] = message
        elif message.role == "tool" or not message.failed:
            break
    return found
