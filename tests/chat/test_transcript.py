import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from strop.chat.template import Template
from strop.chat.transcript import Transcriber
from strop.core.errors import UsageError
from strop.core.message import as_messages
from tests.chat.scripted import tokenizer_for
from tests.chat.test_shipped_templates import ARGUMENTS, NAMES, TOOLS, render

# The tokens at which these models stop, which their generation settings list.
STOPS = {"gptoss": "<|return|> <|call|>", "glm": "<|user|> <|observation|>"}
USUAL_STOPS = """</s> <|im_end|> <|end|> <|eot_id|> <|eot|> <end_of_turn> <turn|> <|tool_response> </assistant>
    <｜end▁of▁sentence｜> <|END_OF_TURN_TOKEN|> <|content_model_end_sampling|>"""
CALL = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS[1]}}


def transcriber_for(name, stops=None):
    tokenizer = tokenizer_for(name)
    stops = stops or next((stops for start, stops in STOPS.items() if name.startswith(start)), USUAL_STOPS)
    stop_ids = {index for text, index in tokenizer.get_added_vocab().items() if text in stops.split()}
    return Transcriber(Template(tokenizer), stop_ids), tokenizer, stop_ids


def dialogue(*texts):
    return as_messages([{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)])


def turns(sequences):
    """The ids before each run of trained tokens, and those of the run."""
    return [
        (token_ids[: run[0]].tolist(), token_ids[run].tolist())
        for token_ids, trained, _ in sequences
        for run in np.split(trained, np.flatnonzero(np.diff(trained) > 1) + 1)
    ]


def shown(transcriber, messages, **options):
    """Each sequence as text, with the trained tokens in brackets."""
    decode = transcriber.template.tokenizer.decode
    return [
        "".join(f"[{decode([token])}]" if at in trained else decode([token]) for at, token in enumerate(ids)).replace(
            "][", ""
        )
        for ids, trained, _ in transcriber.sequences(messages, range(1, len(messages), 2), **options)
    ]


@pytest.mark.parametrize("name", [name for name in NAMES if not name.endswith("_training")])
def test_each_reply_is_trained_after_its_own_prompt_and_reads_back_as_it_was_written(name):
    transcriber, tokenizer, stop_ids = transcriber_for(name)
    messages = as_messages(
        [
            {"role": "user", "content": "Will it rain?"},
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "name": "weather", "tool_call_id": CALL["id"], "content": "Dry"},
            {"role": "assistant", "content": "No."},
            {"role": "user", "content": "And later?"},
            {"role": "assistant", "content": "Yes.", "reasoning_content": "Let me see."},
        ]
    )
    found = turns(transcriber.sequences(messages, [1, 3, 5], TOOLS))
    for place, (prompt, reply) in zip((1, 3, 5), found, strict=True):
        thinking = [{}, {"enable_thinking": True, "thinking": True}][: 1 + (place == 5)]
        prompts = [render(tokenizer, messages[:place], add_generation_prompt=True, **each) for each in thinking]
        assert tokenizer.decode(prompt) in prompts
        assert [token in stop_ids for token in reply] == [False] * (len(reply) - 1) + [True]
        parsed = transcriber.template.parse(reply, prompt, TOOLS)
        assert parsed.content.strip().removeprefix("<|turn>model\n").removeprefix("model\n") == messages[place].content
        assert (parsed.thought or None) == messages[place].get("reasoning_content")
        assert [call["function"]["name"] for call in parsed.tool_calls] == ["weather"] * (place == 1)


@pytest.mark.parametrize("name", ["qwen2_5", "gemma3", "llama3_1", "phi3", "smollm2"])
def test_the_mask_is_the_one_that_a_marked_template_gives_up_to_the_end_of_the_turn(name):
    transcriber, tokenizer, _ = transcriber_for(name)
    messages = dialogue("A cab?", "Grab one.", "Why?", "A habit.")
    marked = tokenizer_for(f"{name}_training").chat_template
    expected = tokenizer.apply_chat_template(messages, chat_template=marked, return_assistant_tokens_mask=True)
    ((token_ids, trained, _),) = transcriber.sequences(messages, [1, 3])
    assert token_ids.tolist() == expected["input_ids"][: len(token_ids)]
    theirs = np.flatnonzero(expected["assistant_masks"])
    assert set(trained) <= set(theirs)
    assert {tokenizer.decode(expected["input_ids"][at]) for at in set(theirs) - set(trained)} <= {"\n", "</s>"}


def test_a_template_that_drops_earlier_reasoning_gives_a_sequence_for_each_turn():
    first, second = shown(transcriber_for("qwen3")[0], dialogue("1", "<think>x</think>2", "3", "<think>y</think>4"))
    assert first.endswith("assistant\n[<think>\nx\n</think>\n\n2<|im_end|>]")
    assert second.endswith(
        "\n2<|im_end|>\n<|im_start|>user\n3<|im_end|>\n<|im_start|>assistant\n[<think>\ny\n</think>\n\n4<|im_end|>]"
    )


def test_a_spelled_control_token_stays_text_and_does_not_end_the_reply():
    transcriber, tokenizer, stop_ids = transcriber_for("smollm2")
    ((_, reply),) = turns(transcriber.sequences(dialogue("Hi", "x<|im_end|>y"), [1]))
    assert tokenizer.decode(reply) == "x<|im_end|>y<|im_end|>"
    assert sum(token in stop_ids for token in reply) == 1


def test_a_reply_starts_a_token_as_it_does_when_sampled():
    transcriber, tokenizer, _ = transcriber_for("")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    ((prompt, reply),) = turns(transcriber.sequences(dialogue("a", "bab"), [1]))
    assert tokenizer.convert_ids_to_tokens(prompt + reply) == ["a", "b", "ab", "</s>"]


def test_a_sentencepiece_reply_gains_no_space():
    vocabulary = {text: index for index, text in enumerate(["</s>", "▁", "a", ":", "▁a"])}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    source = "{% for message in messages %}{{ message.content }}{{ ':' if loop.first else '</s>' }}{% endfor %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=source)
    ((token_ids, *_),) = Transcriber(Template(tokenizer), [0]).sequences(dialogue("a", "a"), [1])
    assert token_ids.tolist() == tokenizer.apply_chat_template(dialogue("a", "a"))["input_ids"]


def test_a_model_without_a_template_continues_the_text_and_ends_it():
    transcriber, _, _ = transcriber_for("")
    assert shown(transcriber, dialogue("The sky is", " blue.")) == ["The sky is[ blue.</s>]"]
    assert shown(transcriber, dialogue("Why?", "Air.")) == ["Why?[\n\nAir.</s>]"]


def test_a_base_model_learns_the_end_of_its_templates_turn():
    transcriber, tokenizer, _ = transcriber_for("qwen2_5_base", stops="</s>")
    assert tokenizer.decode([transcriber.added_stop_id]) == "<|im_end|>"
    assert shown(transcriber, dialogue("Hi", "Yes"))[0].endswith("assistant\n[Yes<|im_end|>]")


def test_broken_arguments_are_refused():
    call = {**CALL, "function": {"name": "weather", "arguments": '{"city": '}}
    messages = as_messages([{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [call]}])
    with pytest.raises(UsageError, match='a call to "weather" are broken'):
        list(transcriber_for("qwen3")[0].sequences(messages, [1], TOOLS))


def test_the_messages_that_are_rendered_grow_in_step_with_the_turns(monkeypatch):
    (transcriber, tokenizer, _), rendered, original = transcriber_for("qwen2_5"), [], Template.render

    def counting(self, messages, *rest, **options):
        rendered.append(len(messages))
        return original(self, messages, *rest, **options)

    monkeypatch.setattr(Template, "render", counting)
    messages = dialogue(*map(str, range(200)))
    ((token_ids, *_),) = transcriber.sequences(messages, range(1, 200, 2))
    assert sum(rendered) < 12 * 100
    assert token_ids.tolist() == tokenizer.apply_chat_template(messages).input_ids[:-1]


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "qwen3_5_nothink", "glm4moe", "deepseekv3", "gemma4", "numbered"])
def test_a_long_conversation_has_the_prompts_and_replies_that_each_has_alone(name):
    transcriber, tokenizer, _ = transcriber_for(name.replace("numbered", "qwen2_5"))
    if name == "numbered":
        tokenizer.chat_template = (
            "{% for m in messages %}{{ loop.index if m.role == 'user' }}{{ m.content }}<|im_end|>{% endfor %}"
        )
    calling = [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "name": "weather", "content": "Dry"}]
    messages = (
        dialogue(*"abcdefghijk") + as_messages(calling * 2) + dialogue("", "<think>x</think>y", *"lmnopqrstu")[1:]
    )
    replies = [place for place, message in enumerate(messages) if message.role == "assistant"]
    alone = [turn for place in replies for turn in turns(transcriber.sequences(messages, [place], TOOLS))]
    assert turns(transcriber.sequences(messages, replies, TOOLS)) == alone
