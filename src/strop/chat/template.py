"""Render messages with a model's chat template, and probe the template for how it writes tool calls and reasoning."""

import inspect
import json
import secrets
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from importlib.resources import files
from itertools import groupby
from typing import TYPE_CHECKING, Any

from strop.chat.codec import Codec
from strop.chat.formats import FORMATS, HERMES, THINK, Call, Format, ToolSchemas, arguments_of
from strop.chat.images import expand_markers, images_in, locate_images
from strop.chat.reply import DEFAULT_PARSING, ParseOptions, Reply, common_prefix, parse_reply, split_reasoning
from strop.core.errors import UsageError
from strop.core.images import ImageSpan, Processor, is_image_part
from strop.core.message import Message, image_parts
from strop.core.sampler import Completion, VersionSpan

if TYPE_CHECKING:
    import jinja2
    from transformers import PreTrainedTokenizerBase

Variables = Mapping[str, Any]

PLACEHOLDER = secrets.token_hex(12)  # given as a message's content, to find that content in the rendered text
# A first message with this key is a prompt that is already rendered. The value is the generation prompt that ends it.
RENDERED = "generation_prompt"
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

_PROMPT_TAIL_TOKENS = 64  # enough to see whether a prompt ends with the opening tag of the reasoning


class Template:
    """Converts messages to token ids, and sampled ids to a reply. It is stateless, so all rollouts share one.

    `variables`, such as `enable_thinking`, go to the chat template. If the template ignores tools, the tokenizer gets
    an extended template, which is then saved with the model. Only a model with a `processor` can be shown images.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        variables: Variables | None = None,
        processor: Processor | None = None,
    ) -> None:
        self.tokenizer, self._processor = tokenizer, processor
        self.codec = Codec(tokenizer)
        self._reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}
        self._has_stock_rendering = tokenizer.apply_chat_template.__module__ == "transformers.tokenization_utils_base"
        self._variables = self._checked(variables)
        self._traits = TemplateTraits()
        if tokenizer.chat_template:
            add_string_support(tokenizer)
            add_tool_support(tokenizer)
            self._traits = probe_traits(tokenizer)
        self._without_tools = without_tool_support(tokenizer)
        self.format = self._traits.format or HERMES
        self._last_prompt = "", ""
        self._tail_text = lru_cache(maxsize=1024)(self.codec.decode)

    @property
    def takes_images(self) -> bool:
        return self._processor is not None

    @property
    def processor(self) -> Processor:
        if self._processor is None:
            raise UsageError(
                "A message has an image, and strop can give this model only text. Use one of the vision models that "
                "docs/guides/images.md lists."
            )
        return self._processor

    @property
    def has_reasoning(self) -> bool:
        """Whether this is a reasoning model. For any other, `<think>` is ordinary text that a prompt asked for."""
        return self.format.reasoning_tags != THINK or any(tag in str(self.tokenizer.chat_template) for tag in THINK)

    def prompt_ids(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: ToolSchemas | None = None,
        variables: Variables | None = None,
    ) -> list[int]:
        """The token ids of a conversation, ending with the generation prompt."""
        return self.codec.encode(self.render(messages, tools, variables))

    def image_spans(
        self, messages: Sequence[Mapping[str, Any]], token_ids: Sequence[int], start: int = 0
    ) -> tuple[ImageSpan, ...]:
        """Where the images of these messages are, among the token ids from `start` on."""
        return locate_images(images, token_ids, self.processor, start) if (images := images_in(messages)) else ()

    def parse(
        self,
        token_ids: Sequence[int],
        prompt_ids: Sequence[int] = (),
        tools: ToolSchemas | None = None,
        parsing: ParseOptions = DEFAULT_PARSING,
        call_seed: int = 0,
    ) -> Reply:
        """Parse sampled token ids. `prompt_ids` show whether the prompt has already opened the reasoning."""
        codec = self.codec_for(parsing)
        text = codec.decode(token_ids[:-1]) if self.end_token(token_ids) else parsing.text(token_ids, codec.decode)
        return parse_reply(text, self.prompt_tail(prompt_ids), tools or (), self.format, codec, call_seed)

    def parse_completion(
        self,
        prompt_ids: Sequence[int],
        prefix_length: int,
        completion: Completion,
        tools: ToolSchemas | None,
        parsing: ParseOptions,
        call_seed: int,
    ) -> tuple[Completion, Reply]:
        """Parse a completion, with the prompt's last `prefix_length` tokens as the start of the reply.

        With `parsing.one_call`, the completion is returned without the tokens after the first tool call.
        """
        start = len(prompt_ids) - prefix_length
        before, token_ids = prompt_ids[:start], [*prompt_ids[start:], *completion.token_ids]
        reply = self.parse(token_ids, before, tools, parsing, call_seed)
        if not parsing.one_call or len(reply.tool_calls) < 2 or not tools:
            return completion, reply
        codec = self.codec_for(parsing)
        text, tail = codec.decode(token_ids), self.prompt_tail(before)
        # Calls inside the reasoning do not count.
        _, rest = split_reasoning(self.format.with_opening_tag(text, tail), self.format.reasoning_tags)
        end, bracket = self.format.first_call_end(rest, tools)
        end += len(text) - len(rest)
        count = bisect_left(
            range(len(token_ids)), end, prefix_length + 1, key=lambda n: len(codec.decode(token_ids[:n]))
        )
        reply = parse_reply(text[:end] + bracket, tail, tools, self.format, codec, call_seed)
        return _stopped_after(completion, count - prefix_length), reply

    def codec_for(self, parsing: ParseOptions) -> Codec:
        return self.codec.with_special_tokens if parsing.keep_special else self.codec

    def prompt_tail(self, prompt_ids: Sequence[int]) -> str:
        return self._tail_text(tuple(prompt_ids[-_PROMPT_TAIL_TOKENS:]))

    def forced_call_ids(
        self, names: Sequence[str], tools: ToolSchemas | None, variables: Variables | None = None
    ) -> list[int]:
        """The token ids that start every call to one of these tools. Prefilling them forces such a call.

        This is for a sampler without grammars. It skips any reasoning, and leaves the arguments free.
        """
        if not names:
            return []
        question = Message(role="user", content="?")
        prompt = self.render([question], tools, variables)
        calls = [
            {"id": digit * 9, "function": {"name": name, "arguments": arguments}}
            for name in (min(names), max(names))
            for digit, arguments in (("0", {}), ("1", {"a": 1}))
        ]
        turns = [[question, Message(role="assistant", tool_calls=[call])] for call in calls]
        shared = common_prefix([self.render(turn, tools, variables, generation_prompt=False) for turn in turns])
        # Tokenizers join punctuation and spaces to what follows, so the model must sample the trailing ones.
        opening = shared.removeprefix(prompt).rstrip(' {"')
        if (
            not shared.startswith(prompt)
            or not parse_reply(opening, prompt, tools or (), self.format, self.codec).tool_calls
        ):
            raise UsageError('A call cannot be forced in this model\'s format. Set tool_choice to "auto".')
        return self.codec.encode_after(self.codec.encode(prompt)[-1], opening)

    def end_token(self, token_ids: Sequence[int]) -> str:
        """The control token with which a reply ended its turn, or "" if it was cut off."""
        last = self.codec.controls.get(token_ids[-1], "") if len(token_ids) else ""
        return "" if last in self.format.reasoning_tags else last

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: ToolSchemas | None = None,
        variables: Variables | None = None,
        generation_prompt: bool = True,
    ) -> str:
        """Render to marked text (see `codec`), in which only the template's own tokens are control tokens."""
        if not messages:
            raise UsageError("A conversation needs at least one message.")
        if RENDERED in (first := messages[0]):
            if generation_prompt and len(messages) == 1:
                return f"{first['content']}{first[RENDERED]}"
            rest = self.render(
                [Message(role="user", content=PLACEHOLDER), *messages[1:]], tools, variables, generation_prompt
            )
            return f"{first['content']}{rest.partition(PLACEHOLDER)[2]}"
        if tools and not self._traits.format:
            raise UsageError(
                "This model has no chat template, or one whose tool calls strop cannot read. "
                "Use a model in a format that docs/reference/models.md lists, or leave the tools out."
            )
        variables = self._variables | self._checked(variables)
        if not (images := images_in(messages)):
            return self._apply(messages, tools, variables, generation_prompt)
        processor = self.processor
        return expand_markers(self._apply(messages, tools, variables, generation_prompt), images, processor)

    def _apply(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: ToolSchemas | None,
        variables: Variables,
        generation_prompt: bool,
    ) -> str:
        try:
            if not self.tokenizer.chat_template:  # a base model continues plain text
                return "\n\n".join(self._inline(Message(message)) for message in messages)
            normal = [self._normalize(Message(message)) for message in messages]
            has_tools = tools or any("tool_calls" in each or each.get("role") == "tool" for each in normal)
            source = None if has_tools else self._without_tools  # the same text, in half the time
            for index, each in enumerate(normal):
                # `tools.jinja` can join only text, and so can most templates in a tool's result.
                is_joined = each.get("role") == "tool" or (index == 0 and tools and self._without_tools)
                if isinstance(each["content"], list) and (is_joined or not self._image_text[1]):
                    each["content"] = self._inline(Message(messages[index]))
            variables = self.codec.marked(variables) | {"add_generation_prompt": generation_prompt}
            if not tools and self._is_plain(normal, variables):
                return self._render_plain(source, normal, variables)
            tools = self.codec.marked(tools) or None
            text = self.tokenizer.apply_chat_template(
                normal, chat_template=source, tools=tools, tokenize=False, **variables
            )
        except UsageError:  # from the processor, which loads at the first image
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise UsageError(f"The model's chat template cannot render this conversation: {error}") from error
        return str(text)

    def render_prompt(
        self, messages: Sequence[Mapping[str, Any]], tools: ToolSchemas | None, variables: Variables | None
    ) -> str:
        """`render` with a cache of one entry, because the rollouts of a group share their first prompt."""
        key, last = repr((messages, tools, variables)), self._last_prompt
        if key != last[0]:
            last = self._last_prompt = key, self.render(messages, tools, variables)
        return last[1]

    def _is_plain(self, messages: Sequence[Mapping[str, Any]], variables: Variables) -> bool:
        """Whether `apply_chat_template` would give these to Jinja unchanged."""
        return (
            self._has_stock_rendering
            and all(len(each) == 2 and type(each.get("role")) is type(each["content"]) is str for each in messages)
            and all(type(value) in (str, int, float, bool) for value in variables.values())
        )

    def _render_plain(self, source: str | None, messages: Sequence[Mapping[str, Any]], variables: Variables) -> str:
        """Skip `apply_chat_template`, whose checks and copies of the messages take longer than the rendering."""
        template, names = _compiled(self.tokenizer.get_chat_template(source))
        inputs = {"messages": messages, "tools": None, "documents": None}
        context = template.new_context(
            {**names, **self.tokenizer.special_tokens_map, **variables, **inputs}, shared=True
        )
        return "".join(template.root_render_func(context))

    def _checked(self, variables: Variables | None) -> dict[str, Any]:
        for name in self._reserved.intersection(variables or ()):
            raise UsageError(f'"{name}" cannot be set as a variable of the chat template. Leave it out.')
        return dict(variables or {})

    def _normalize(self, message: Message) -> dict[str, Any]:
        """Convert a message to the layout that this template expects, with all its text marked."""
        role, content = message.get("role"), message.get("content")
        if len(message) == 2 and role and isinstance(content, str):  # most messages
            normal = {"role": self.codec.marked(role), "content": self.codec.marked(content)}
            return normal | self._reasoning_and_content(message) if role == "assistant" else normal
        if isinstance(content, list) and not all("text" in part or is_image_part(part) for part in content):
            raise ValueError("a message has a part that is neither text nor an image.")
        normal = {key: value for key, value in message.items() if value and key not in REASONING_KEYS}
        normal["content"] = message.content
        if image_parts([message]):
            if role == "assistant":
                raise ValueError("a message of the assistant has an image.")
            normal["content"] = [
                {"type": "image"} if is_image_part(part) else {"type": "text", "text": part["text"]}
                for part in message["content"]
            ]
        if message.tool_calls:
            normal["tool_calls"] = [self._normalize_call(call) for call in message.tool_calls]
        normal = self.codec.marked(normal)
        return normal | self._reasoning_and_content(message) if message.role == "assistant" else normal

    def _inline(self, message: Message) -> str:
        """The content as marked text, with the template's text for each image."""
        if not image_parts([message]):
            return self.codec.marked(message.content)
        # Text is marked after it is joined, or two parts could spell a control token.
        runs = groupby(message["content"], is_image_part)
        return "".join(
            self._image_text[0] * len(list(parts))
            if are_images
            else self.codec.marked(Message(content=list(parts)).content)
            for are_images, parts in runs
        )

    @cached_property
    def _image_text(self) -> tuple[str, bool]:
        """What the template writes for an image part, and whether it reads such parts at all."""
        parts = [{"type": "text", "text": PLACEHOLDER}, {"type": "image"}, {"type": "text", "text": PLACEHOLDER}]
        for source in (self._without_tools, self.processor.chat_template):
            text = _probe(self.tokenizer, [{"role": "user", "content": parts}], chat_template=source)
            if self.processor.marker in (between := "".join(text.split(PLACEHOLDER)[1:2])):
                return between, source is self._without_tools
        return self.processor.marker, False

    def _normalize_call(self, call: Mapping[str, Any]) -> dict[str, Any]:
        try:
            arguments = arguments_of(call["function"].get("arguments"))
        except ValueError:  # most templates can render only a dict
            arguments = {}
        function = {
            "name": call["function"].get("name") or "unknown",
            "arguments": json.dumps(arguments, ensure_ascii=False) if self._traits.arguments_as_text else arguments,
        }
        return {**call, "type": "function", "function": function}

    def _reasoning_and_content(self, message: Message) -> dict[str, str]:
        mark, key = self.codec.marked, self._traits.reasoning_key
        reasoning, content = split_reasoning(message.content)
        if key is None:
            if reasoning is None:
                return {}
            opening, closing = self.format.reasoning_tags
            indent, closed = message.content.partition("<think>")[0], "</think>" in message.content
            return {"content": indent + opening + mark(reasoning) + closing * closed + mark(content)}
        if reasoning is not None:
            reasoning, content = reasoning.strip(), content.lstrip()
        elif not (reasoning := reasoning_field(message)):
            return {}
        if message.tool_calls and not self.format.content_with_reasoning_and_call:
            content = ""
        return {key: mark(reasoning), "content": mark(content)}


@lru_cache
def _compiled(source: str) -> tuple["jinja2.Template", dict[str, Any]]:
    """A template in the sandbox of `transformers`, and its global names, which `render` would gather on each call."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    template = _compile_jinja_template(source)
    return template, dict(template.globals)


def _stopped_after(completion: Completion, count: int) -> Completion:
    routing, dropped = completion.routing, len(completion.token_ids[count:])
    return Completion(
        completion.token_ids[:count],
        completion.logprobs[:count],
        [VersionSpan(version, start, min(end, count)) for version, start, end in completion.versions if start < count],
        "stop",
        completion.top_logprobs[:count],
        kept=completion.kept[:count],
        routing=None if routing is None else routing[: len(routing) - dropped],
        allowed=completion.allowed[:count],
    )


def reasoning_field(message: Mapping[str, Any]) -> str:
    """The reasoning that a message holds in a separate field, or "" if it has none."""
    return next((message[key] for key in REASONING_KEYS if message.get(key) and isinstance(message[key], str)), "")


_PREAMBLE = files("strop.chat").joinpath("tools.jinja").read_text(encoding="utf-8")
_STRINGS_AS_PARTS = files("strop.chat").joinpath("parts.jinja").read_text(encoding="utf-8")
_ARGUMENTS = {"probe_key": "probe_value"}
_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "probe_use", "parameters": _PARAMETERS}}]
_QUESTION = {"role": "user", "content": "probe_question"}
_RESULT = {"role": "tool", "name": "probe", "tool_call_id": "probe0001", "content": "probe_result"}


@dataclass(frozen=True)
class TemplateTraits:
    """What probing found out about a template. `format` is None if no known format parses its tool calls.

    `reasoning_key` is the message field in which the template expects reasoning, or None for inside the content.
    """

    format: Format | None = None
    arguments_as_text: bool = False
    reasoning_key: str | None = None


def probe_traits(tokenizer: "PreTrainedTokenizerBase") -> TemplateTraits:
    prompt = _probe(tokenizer, [_QUESTION], add_generation_prompt=True)
    answers = ({"role": "assistant", "content": "probe_answer"}, _probe_call(as_text=False))
    reasoning_keys = (
        key
        for key in REASONING_KEYS
        for answer in answers
        if "probe_reasoning" in _probe(tokenizer, [_QUESTION, {**answer, key: "probe_reasoning"}])
    )
    reasoning_key = next(reasoning_keys, None)
    for as_text in (False, True):
        text = _probe(tokenizer, [_QUESTION, _probe_call(as_text)])
        turn = text.removeprefix(prompt) if text.startswith(prompt) else text.partition("probe_question")[2]
        turn = turn.rstrip().removesuffix(str(tokenizer.eos_token))
        for fmt in FORMATS.values():
            if fmt.split_calls(turn, _TOOLS)[1] == [Call("probe", json.dumps(_ARGUMENTS))]:
                return TemplateTraits(fmt, as_text, reasoning_key)
    return TemplateTraits(reasoning_key=reasoning_key)


def add_string_support(tokenizer: "PreTrainedTokenizerBase") -> None:
    """Some vision models' templates read only lists of parts, and drop a string silently. Prepend `parts.jinja`."""
    if "probe_question" not in _probe(tokenizer, [_QUESTION]):
        source = _STRINGS_AS_PARTS + tokenizer.get_chat_template()
        if "probe_question" in _probe(tokenizer, [_QUESTION], chat_template=source):
            tokenizer.chat_template = source


def add_tool_support(tokenizer: "PreTrainedTokenizerBase") -> None:
    """If the template drops tools, calls or results, prepend `tools.jinja`, which turns them into plain text."""
    keeps_calls = _keeps_calls(tokenizer)
    if keeps_calls and "probe_use" in _probe(tokenizer, [_QUESTION]):
        return
    source = f"{{%- set strop_writes_calls = {not keeps_calls} %}}\n{_PREAMBLE}{tokenizer.get_chat_template()}"
    if _keeps_calls(tokenizer, chat_template=source):
        tokenizer.chat_template = source


def without_tool_support(tokenizer: "PreTrainedTokenizerBase") -> str | None:
    """The template as it was before `add_tool_support`, or None if that added nothing."""
    before, found, original = str(tokenizer.chat_template).partition(_PREAMBLE)
    return original if found and before.count("\n") == 1 else None


def _keeps_calls(tokenizer: "PreTrainedTokenizerBase", **options: Any) -> bool:
    texts = (_probe(tokenizer, [_QUESTION, _probe_call(as_text), _RESULT], **options) for as_text in (False, True))
    return any("probe_value" in text and "probe_result" in text for text in texts)


def _probe_call(as_text: bool) -> dict[str, Any]:
    function = {"name": "probe", "arguments": json.dumps(_ARGUMENTS) if as_text else _ARGUMENTS}
    call = {"id": _RESULT["tool_call_id"], "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _probe(tokenizer: "PreTrainedTokenizerBase", messages: list[Any], **options: Any) -> str:
    """The rendered text, or "" if the template rejects the conversation."""
    try:
        return str(tokenizer.apply_chat_template(messages, tools=list(_TOOLS), tokenize=False, **options))
    except Exception:  # a template is a program, and can fail in any way
        return ""
