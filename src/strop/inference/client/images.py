"""Send a prompt's images to a server with its token ids, and check that the server has used them."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from strop.core.errors import RolloutError, UsageError
from strop.core.images import ImageSpan, Processor
from strop.ipc.peer import ServerClient

VLLM_ROUTE = "/inference/v1/generate"  # vLLM's /v1/completions takes no images
MAX_TOP_LOGPROBS = 20  # vLLM's default limit


def image_fields(images: Sequence[ImageSpan]) -> dict[str, Any]:
    """What images add to a request for strop's /v1/completions."""
    listed = [{"url": span.image.url, "start": span.start, "end": span.end} for span in images]
    return {"images": listed} if listed else {}


def check_images_used(server: ServerClient, choice: Mapping[str, Any], images: Sequence[ImageSpan]) -> None:
    """Servers ignore fields that they do not know, and would read the placeholders as text."""
    if images and choice.get("image_count") != len(images):
        raise UsageError(f"{server.name} ignored a prompt's images. Serve the model with strop 0.2 or later.")


class VllmImages:
    """Samples from vLLM with images. vLLM takes one marker token for each, and writes the placeholders itself."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, processor: Processor) -> None:
        self._tokenizer, self._processor = tokenizer, processor

    async def complete(
        self, server: ServerClient, body: Mapping[str, Any], images: Sequence[ImageSpan]
    ) -> dict[str, Any]:
        """Take a request for /v1/completions, and return its choice as that route would."""
        others = ("model", "prompt", "images", "return_token_ids", "return_tokens_as_token_ids")
        sampling = {name: value for name, value in body.items() if name not in others}
        if 0 < sampling["logprobs"] < MAX_TOP_LOGPROBS:  # this route counts the sampled token among them
            sampling["logprobs"] += 1
        request = {
            "model": body["model"],
            "token_ids": self.with_markers(body["prompt"], images),
            "content_parts": [{"type": "image_url", "url": span.image.url} for span in images],
            "sampling_params": sampling,
            "return_token_ids": True,
        }
        hint = "Images need vLLM 0.32 or later, started with --enable-scale-out."
        answer = await server.call("POST", VLLM_ROUTE, json=request, hint=hint)
        with server.reading(VLLM_ROUTE):
            if answer["prompt_token_ids"] != body["prompt"]:
                raise RolloutError(
                    f"{server.name} turned a prompt with images into other tokens than strop did "
                    f"({len(answer['prompt_token_ids'])} against {len(body['prompt'])}). Give vLLM the run's "
                    "processor_kwargs as --mm-processor-kwargs, or sample with strop's own engine."
                )
            choice = answer["choices"][0]
            tokens = choice["logprobs"]["content"]
            tops = [{str(top["token_id"]): top["logprob"] for top in token["top_logprobs"]} for token in tokens]
            logprobs = {"token_logprobs": [token["logprob"] for token in tokens], "top_logprobs": tops}
        # Its versions would be too new for a reply that has kept an old adapter.
        return {**choice, "logprobs": logprobs, "weight_versions": None}

    def with_markers(self, prompt_ids: Sequence[int], images: Sequence[ImageSpan]) -> list[int]:
        """The prompt as it was before the processor replaced each image's marker."""
        token_ids, placeholder = list(prompt_ids), self._processor.placeholder_id
        for span in reversed(images):
            own = self._encode(self._processor.placeholders(span.image.size).text)
            before, after = own.index(placeholder), own[::-1].index(placeholder)
            start, end = span.start - before, span.end + after
            # The outermost tokens may also hold some of the text around the image, as Gemma's newlines do.
            left, _, right = self._decode(token_ids[start:end]).partition(self._decode(own))
            token_ids[start:end] = self._encode(left + self._processor.marker + right)
        return token_ids

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))
