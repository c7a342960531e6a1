"""Render given text as if the model had sampled it: a whole reply, a prefill, or a prompt that is already rendered."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from strop.chat.formats import ToolSchemas
from strop.chat.reply import common_prefix, split_reasoning
from strop.chat.template import PLACEHOLDER, RENDERED, Template, Variables, reasoning_field
from strop.core.errors import UsageError
from strop.core.message import Message, as_messages, image_parts

_ENABLE_THINKING = {"enable_thinking": True, "thinking": True}  # templates use either name
_UNFINISHED_TAG = re.compile(r"[<\[][^>\]\s]*$")
# In a prompt that a chat template has already rendered: the end of the user's turn, and the assistant's header.
END_OF_USER_TURN = re.compile(
    r"(?:(?:<\|\w{1,20}\|>|<end_of_turn>|<turn\|>|</s>)\s{0,2})?"
    r"(?:<\|(?:im_start|start_header_id|header_start|start_of_role|start)\|>assistant"
    r"|<\|assistant\|>|<｜Assistant｜>|<start_of_turn>model|<\|turn>model|<\|START_OF_TURN_TOKEN\|><\|CHATBOT)"
    r"| ?\[/INST\]|(?:<\|(?:im_end|eot_id|end|end_of_text)\|>|<end_of_turn>)\s*\Z"
)


def render_turn(
    template: Template, history: Sequence[Message], message: Message, tools: ToolSchemas, variables: Variables
) -> tuple[str, str, Variables]:
    """Render an assistant message after a history, as the model would have sampled it.

    Returns the prompt and the reply as marked text, and the template variables that give that prompt. The reply
    includes whatever the template writes after the message.
    """
    opening, closing = template.format.reasoning_tags
    inline, content = split_reasoning(message.content)
    reasoning = template.codec.marked((inline or reasoning_field(message)).strip())
    prompt, variables = _prompt(template, history, tools, variables, thinking=bool(reasoning))
    render = partial(template.render, tools=tools, variables=variables)
    reply = _render_reply(template, render, history, prompt, message)

    opened, closed = (prompt.rstrip().endswith(marker) for marker in (opening, closing))
    shown, has_closing, _ = reply.partition(closing)
    if (opened or reasoning) and not closed and not (has_closing and reasoning in shown):  # reasoning was dropped
        bare = Message(role="assistant", content=content, tool_calls=message.tool_calls)
        rest = _render_reply(template, render, history, prompt, bare).lstrip()
        rest = rest.removeprefix(opening).lstrip().removeprefix(closing).lstrip()
        start = "" if opened else f"{opening}\n"
        reply = f"{start}{reasoning}\n{closing}\n\n{rest}"
    return prompt, reply, variables


def prefill_ids(
    template: Template, history: Sequence[Message], message: Message, tools: ToolSchemas, variables: Variables
) -> tuple[list[int], Variables]:
    """The token ids that prefill the reply with this message, and the template variables that its prompt needs."""
    codec, (reasoning, _) = template.codec, split_reasoning(message.content)
    in_reasoning = reasoning is not None and "</think>" not in message.content
    prompt, variables = _prompt(template, history, tools, variables, thinking=in_reasoning)
    if not template.tokenizer.chat_template:
        text = codec.marked(f"\n\n{message.content}")
    elif not (message.content or reasoning_field(message)) or (len(history) == 1 and RENDERED in history[0]):
        text = message.content
    elif not in_reasoning:
        ended = Message(message, content=message.content + PLACEHOLDER)
        prompt, reply, variables = render_turn(template, history, ended, tools, variables)
        text = reply.partition(PLACEHOLDER)[0]
    elif prompt.rstrip().endswith(template.format.reasoning_tags[0]):
        text = codec.marked(str(reasoning).lstrip() if prompt[-1].isspace() else reasoning)
    else:
        text = template.format.reasoning_tags[0] + codec.marked(reasoning)
    return codec.encode_continuing(prompt, codec.encode(prompt)[-1], text), variables


def join_prefills(messages: Sequence[Mapping[str, Any]], prefills: Collection[str]) -> list[Message]:
    """Join each of these prefills with the reply after it into one message. The reply may repeat the prefill."""
    joined: list[Message] = []
    for message in as_messages(messages):
        if joined and joined[-1].role == message.role == "assistant" and joined[-1].content in prefills:
            prefill = joined.pop().content
            texts = (message.content, split_reasoning(message.content)[1])
            if not any("".join(text.split()).startswith("".join(prefill.split())) for text in texts):
                message["content"] = prefill + message.content
        joined.append(message)
    return joined


def split_rendered(template: Template, message: Message) -> tuple[Message, str] | None:
    """If a user message is a prompt that this template rendered, return it marked `RENDERED`, and its prefill."""
    text, (head, user_start, user_end, gen_prompt) = message.content, _user_frame(template)
    starts = (*template.codec.controls.values(), head.lstrip()[:7] or PLACEHOLDER)
    if message.role != "user" or RENDERED in message or image_parts([message]):
        return None
    if not gen_prompt.strip() or not text.lstrip().startswith(starts):
        return None
    opening, closing = map(re.escape, template.format.reasoning_tags)
    # The generation prompt, without any reasoning tags at its end.
    header = re.sub(rf"(?<=\S)(\s*)(?:{opening}\s*)?(?:{closing}\s*)?\Z", r"\1", gen_prompt, count=1)
    before, found, after = text.rpartition(header.rstrip())
    if user_end.strip() and header.strip() != user_end.strip() and text.rstrip().endswith(user_end.rstrip()):
        before, prefill = text.rstrip().removesuffix(user_end.rstrip()), ""  # the text has no generation prompt
    elif found:
        # The tags that turn reasoning on or off belong to the prompt, not to the reply.
        prefill = re.sub(rf"\A\s*(?:{opening}\s*)?(?:{closing}\s*)?", "", after)
        gen_prompt = found + after.removesuffix(prefill) if after else header
    else:
        return None
    if user_start not in before:
        return None
    bos = template.tokenizer.bos_token or ""
    missing = bos if head.startswith(bos) and not text.lstrip().startswith(bos) else ""
    return Message(role="user", content=missing + before, **{RENDERED: gen_prompt}), prefill


def is_rendered(text: str) -> bool:
    """Whether the text is the output of one of the common chat templates. This needs no tokenizer."""
    return text.lstrip().startswith(("<", "[")) and bool(END_OF_USER_TURN.search(text))


@lru_cache(maxsize=8)
def _user_frame(template: Template) -> tuple[str, str, str, str]:
    """The text around a user message: all before it, its header, and its end without and with a generation prompt."""
    question = [Message(role="user", content=PLACEHOLDER)]
    try:
        head, _, gen_prompt = template.render(question).partition(PLACEHOLDER)
        end = template.render(question, generation_prompt=False).partition(PLACEHOLDER)[2]
    except UsageError:  # the template may need a system message, or variables that only a task gives
        return "", "", "", ""
    controls = [text for text in template.codec.controls.values() if text in head]
    token = max(controls, key=head.rindex, default="")
    return head, f"{token}user" if token and f"{token}user" in head else token, end, gen_prompt


def _prompt(
    template: Template, history: Sequence[Message], tools: ToolSchemas, variables: Variables, *, thinking: bool
) -> tuple[str, Variables]:
    prompt = template.render(history, tools, variables)
    if thinking and prompt.rstrip().endswith(template.format.reasoning_tags[1]):  # reasoning is off by default
        variables = {**_ENABLE_THINKING, **variables}
        prompt = template.render(history, tools, variables)
    return prompt, variables


def _render_reply(
    template: Template, render: Callable[..., str], history: Sequence[Message], prompt: str, message: Message
) -> str:
    """The text that `render` writes for the message, after the end of `prompt`."""
    if not template.tokenizer.chat_template:
        spaced = prompt[-1:].isspace() or message.content[:1].isspace()
        return template.codec.marked(message.content if spaced else f"\n\n{message.content}")
    whole = render([*history, message], generation_prompt=False)
    if whole.startswith(prompt):
        return whole[len(prompt) :]
    # The template rewrote the history, or gives a finished turn another header. Compare only what follows the history.
    anchor = PLACEHOLDER[::-1]  # the message may contain the placeholder itself
    last = history[-1]
    content = [*last["content"], {"type": "text", "text": anchor}] if image_parts([last]) else last.content + anchor
    history = [*history[:-1], Message(last, content=content)]
    head, rest = (
        text.rpartition(anchor)[2] for text in (render(history), render([*history, message], generation_prompt=False))
    )
    rest = rest[len(_UNFINISHED_TAG.sub("", common_prefix([head, rest]))) :]
    opening, closing = template.format.reasoning_tags
    if prompt.rstrip().endswith(closing):
        return rest.split(closing, 1)[-1]
    return rest.lstrip().removeprefix(opening).lstrip() if prompt.rstrip().endswith(opening) else rest
