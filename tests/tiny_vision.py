"""Tiny random vision models with their families' real chat templates, and `transformers` as their reference."""

import importlib.util
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from strop.model.processor import without_video
from tests.tiny import DELTA_NET, GEMMA_LAYERS, SIZES

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"image_size": 32, "patch_size": 4}
QWEN_TOWER = {"depth": 3, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
QWEN_TOWER |= {"patch_size": 4, "num_position_embeddings": 16}
QWEN_TOKENS = ["<|im_end|>", "<|image_pad|>", "<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
GEMMA_NAMES = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}

# The template, the special tokens (the end of a turn first, and then the placeholder), and the configuration.
FAMILIES = {
    "idefics3": (
        "smolvlm",
        ["<end_of_utterance>", "<image>", "<|im_start|>", "<fake_token_around_image>", "<global-img>", *TILES],
        {"text_config": {**SIZES, "model_type": "llama"}, "vision_config": TOWER, "scale_factor": 2},
    ),
    "qwen3_vl": (
        "qwen3_vl",
        QWEN_TOKENS,
        {
            "text_config": {**SIZES, "num_hidden_layers": 3, "rope_parameters": {**MROPE, "mrope_section": [7, 5, 4]}},
            "vision_config": {**QWEN_TOWER, "deepstack_visual_indexes": [0, 1]},
        },
    ),
    "qwen3_5": (
        "qwen3_5_nothink",
        QWEN_TOKENS,
        {
            "text_config": {
                **SIZES,
                **DELTA_NET,
                "head_dim": 64,
                "rope_parameters": {**MROPE, "mrope_section": [3, 3, 2], "partial_rotary_factor": 0.25},
            },
            "vision_config": QWEN_TOWER,
        },
    ),
    "gemma3": (
        "gemma3",
        ["<end_of_turn>", "<image_soft_token>", "<bos>", "<start_of_turn>", "<start_of_image>", "<end_of_image>"],
        {"text_config": {**SIZES, **GEMMA_LAYERS}, "vision_config": TOWER, "mm_tokens_per_image": 16},
    ),
}


def save_tiny_vision(folder, family="idefics3", **text_changes):
    template, specials, options = FAMILIES["idefics3" if family == "smolvlm" else family]
    vocabulary = {token: index for index, token in enumerate(specials + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(specials)
    names = {"bos_token": "<bos>", "extra_special_tokens": GEMMA_NAMES} if family == "gemma3" else {}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=specials[0], pad_token=specials[0], **names)
    tokenizer.chat_template = (TEMPLATES / f"{template}.jinja").read_text()

    text = {**options["text_config"], "vocab_size": 272, "eos_token_id": 0, "pad_token_id": None, "bos_token_id": None}
    options = options | {"text_config": text | text_changes, "vision_config": dict(options["vision_config"])}
    config = AutoConfig.for_model(family, **options)
    config.image_token_id, config.pad_token_id = 1, None
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():  # as in `save_tiny`
            parameter.add_(0.1 * torch.randn_like(parameter) - 4 * name.endswith("A_log"))
    model.save_pretrained(folder)
    _processor(family, tokenizer).save_pretrained(folder)
    return folder


def _processor(family, tokenizer):
    options = {"tokenizer": tokenizer, "chat_template": tokenizer.chat_template}
    if family == "idefics3":  # a wide image is split into two tiles and a square one into four
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
        return transformers.Idefics3Processor(images, image_seq_len=16, **options)
    if family == "smolvlm":
        images = transformers.SmolVLMImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
        return without_video(transformers.SmolVLMProcessor)(images, image_seq_len=16, **options)
    if family == "gemma3":
        images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
        return transformers.Gemma3Processor(images, image_seq_length=16, **options)
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 256, "longest_edge": 2048})
    return without_video(transformers.Qwen3VLProcessor)(images, **options)


def noise(seed, size=(40, 24)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), dtype=np.uint8))


def asking(*content, role="user"):
    """A message of texts and images."""
    parts = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in content]
    return {"role": role, "content": parts}


class Reference:
    """The model and the processor of `transformers`."""

    def __init__(self, folder, **processor_kwargs):
        self.model = AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )
        self.processor = without_video(transformers.PROCESSOR_MAPPING[type(self.model.config)]).from_pretrained(folder)
        self.options = {"add_special_tokens": False, "return_tensors": "pt", **processor_kwargs}

    def prompt_ids(self, messages):
        parts = [part for each in messages if isinstance(each["content"], list) for part in each["content"]]
        images = [part["image"] for part in parts if part["type"] == "image"]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        return self.processor(text=[text], images=[images], **self.options)["input_ids"][0].tolist()

    def logits(self, token_ids, images):
        """`images` are PIL images, in the order of their placeholders."""
        ids, inputs = torch.tensor([list(map(int, token_ids))]), {}
        if images:
            inputs = self.processor(text=[self.processor.image_token * len(images)], images=[images], **self.options)
            is_image = (ids == self.model.config.image_token_id).long()
            inputs = {key: is_image if "token_type_ids" in key else value for key, value in inputs.items()}
            del inputs["input_ids"], inputs["attention_mask"]
        return self.model(input_ids=ids, use_cache=False, **inputs).logits[0]

    def logprobs(self, token_ids, images):
        """The log-probability of each token but the first."""
        targets = torch.tensor(list(map(int, token_ids[1:])))
        return self.logits(token_ids[:-1], images).log_softmax(-1).gather(1, targets[:, None])[:, 0]
