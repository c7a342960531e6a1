"""How models write thoughts and tool calls. A template's format is the row that reads back a call that it wrote."""

import re
from dataclasses import dataclass

from strop.chat.calls import (
    Call,
    Reader,
    ToolSchemas,
    gemma_arguments,
    json_arguments,
    json_calls,
    python_calls,
    tagged,
)

THINK = ("<think>", "</think>")


@dataclass(frozen=True)
class Format:
    """A call is the pattern `opening`, which may capture the tool's `name`, then a body, then `closing`.

    `framing` is a pattern for whatever else in a reply is not meant for a reader.
    """

    opening: str
    closing: str
    read: Reader
    thought: tuple[str, str] = THINK
    framing: str = "(?!)"
    text_beside_thought_and_call: bool = True

    def take_calls(self, text: str, tools: ToolSchemas) -> tuple[str, list[Call]]:
        """The text without its calls, and the calls. One that is broken is kept, so that it can be answered."""
        # An unclosed call runs to the end, so a match never fails late and the search takes linear time.
        pattern = re.compile(f"{self.opening}(?P<body>.*?)(?:{self.closing}|\\Z)", re.DOTALL)
        calls = []
        for match in pattern.finditer(text):
            name, body = match.groupdict().get("name") or "", match["body"]
            try:
                calls += self.read(name, body, tools)
            except (ValueError, RecursionError):
                named = re.search(r'"name":\s*"([^"]*)"', body)
                calls.append(Call(name or (named[1] if named else ""), body.strip()))
        return pattern.sub("", text), calls


_NAME = r"(?P<name>[^\s<>{}\[\]\"]*+)"
_KEY = r'([^<>"]*+)'

HERMES = Format("<tool_call>", "</tool_call>", json_calls)

FORMATS = {
    "Hermes, Qwen2.5, Qwen3": HERMES,
    "Qwen3.5, Qwen3-Coder, Nemotron": Format(
        rf"<tool_call>\s*(?:<function={_NAME}>)?",
        r"</function>\s*</tool_call>|</tool_call>",
        tagged(rf"<parameter={_KEY}>\n?", r"\n?</parameter>"),
    ),
    "GLM, Laguna": Format(
        rf"<tool_call>\s*{_NAME}", "</tool_call>", tagged(rf"<arg_key>{_KEY}</arg_key>\s*<arg_value>", "</arg_value>")
    ),
    "Llama 3": Format(
        r'\A\s*+(?:<\|python_tag\|>|(?=\{\s*"(?:name|type)".*"(?:parameters|arguments)"))',
        r"<\|eo[tm]_id\|>",
        json_calls,
    ),
    "Harmony (gpt-oss)": Format(
        rf" to=(?:functions\.)?{_NAME}(?:[^<]|<\|channel\|>|<\|constrain\|>){{0,40}}<\|message\|>",
        r"<\|call\|>",
        json_arguments,
        thought=("<|channel|>analysis<|message|>", "<|end|>"),
        framing=r"<\|start\|>assistant|<\|channel\|>\w+",
        text_beside_thought_and_call=False,
    ),
    "Mistral": Format(
        rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?",
        r"(?=\[TOOL_CALLS\])|</s>",
        json_arguments,
        thought=("[THINK]", "[/THINK]"),
    ),
    "Mistral 7B, Nemo": Format(r"\[TOOL_CALLS\]", "</s>", json_calls),
    "DeepSeek-V3": Format(
        rf"<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>{_NAME}\s*```json)?",
        r"(?:```)?<｜tool▁call▁end｜>",
        json_arguments,
        framing="<｜tool▁calls▁(?:begin|end)｜>",
    ),
    "DeepSeek-V3.1": Format(
        rf"<｜tool▁call▁begin｜>{_NAME}(?:<｜tool▁sep｜>)?",
        "<｜tool▁call▁end｜>",
        json_arguments,
        framing="<｜tool▁calls▁(?:begin|end)｜>",
    ),
    "DeepSeek-V4": Format(
        rf'<｜DSML｜ ?invoke name="{_NAME}">',
        "</｜DSML｜ ?invoke>",
        tagged(rf'<｜DSML｜ ?parameter name="{_KEY}" string="\w+">', "</｜DSML｜ ?parameter>"),
        framing=r"</?｜DSML｜ ?\w*calls>",
    ),
    "Gemma 4": Format(
        rf"<\|tool_call>(?:call:)?{_NAME}",
        r"<tool_call\|>",
        gemma_arguments,
        thought=("<|channel>thought", "<channel|>"),
    ),
    "LFM2": Format(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", python_calls),
    "OLMo 3": Format("<function_calls>", "</function_calls>", python_calls),
    "Inkling": Format(
        rf"(?:\A|<\|message_model\|>){_NAME}<\|content_invoke_tool_json\|>",
        r"<\|end_message\|>",
        json_calls,
        thought=("<|content_thinking|>", "<|end_message|>"),
    ),
    "Muse": Format(
        rf'<atem:invoke name="{_NAME}">',
        "</atem:invoke>",
        tagged(rf'<atem:parameter name="{_KEY}">', "</atem:parameter>"),
        thought=("to=self<|message|>", "<|eom|>"),
        framing=r"<\|start\|>assistant| to=[^\s<]*+<\|message\|>|</?atem:function_calls>",
    ),
}
