"""A model's chat template and tokenizer."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from strop.core.message import Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Template:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self.tokenizer = tokenizer

    def prompt_ids(self, messages: Sequence[Message]) -> list[int]:
        """The ids of a conversation, up to where the assistant starts to speak."""
        if not self.tokenizer.chat_template:  # a base model continues plain text
            return self.tokenizer.encode("\n\n".join(message.content for message in messages))
        text = self.tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False)
        # The template writes the beginning-of-text token if the model wants one.
        return self.tokenizer.encode(str(text), add_special_tokens=False)

    def reply(self, token_ids: Sequence[int]) -> Message:
        """The message that sampled ids spell."""
        return Message(role="assistant", content=self.tokenizer.decode(list(token_ids), skip_special_tokens=True))
