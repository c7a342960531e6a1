"""Going straight to a tokenizer's backend gives what transformers gives."""

import numpy as np
from transformers import PreTrainedTokenizerFast

from strop.chat.codec import Codec
from tests.chat.scripted import tokenizer_for

TEXT = "<|im_start|>ab é , n't<|im_end|>"


def test_the_backend_is_used_and_agrees_with_transformers(monkeypatch):
    tokenizer = tokenizer_for("smollm2")
    token_ids, codec = tokenizer.encode(TEXT, add_special_tokens=False), Codec(tokenizer)
    for name in ("encode", "decode"):
        monkeypatch.delattr(next(kind for kind in type(tokenizer).mro() if name in vars(kind)), name)
    assert codec.encode(TEXT) == token_ids
    assert codec.spelling(token_ids) == codec.spelling(np.array(token_ids, np.int32)) == TEXT


def test_truncation_that_was_left_on_in_the_backend_cuts_no_prompt():
    tokenizer = tokenizer_for("smollm2")
    codec = Codec(tokenizer)
    tokenizer.backend_tokenizer.enable_truncation(3)
    assert codec.spelling(codec.encode(TEXT)) == TEXT


def test_a_class_with_a_method_of_its_own_is_not_passed_over():
    class Shouting(PreTrainedTokenizerFast):
        def _decode(self, *arguments, **options):
            return super()._decode(*arguments, **options).upper()

    codec = Codec(Shouting(tokenizer_object=tokenizer_for("smollm2").backend_tokenizer))
    assert codec.spelling(codec.encode("ab")) == "AB"
