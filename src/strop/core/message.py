"""One message of a conversation."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from strop.core.errors import UsageError
from strop.core.images import digest_of, is_data_url, is_image_part, is_link, load_image, source_of, url_part

if TYPE_CHECKING:
    from PIL.Image import Image as PilImage

Prompt = str | Sequence[Mapping[str, Any]]
IMAGE_NAME = "[image]"  # what a reader that takes only text gets for an image


class Message(dict[str, Any]):
    """A message in OpenAI's layout. It is a dict, and its usual keys are attributes too."""

    @property
    def role(self) -> str:
        return self["role"]

    @property
    def content(self) -> str:
        """The text. Content that came as a list of text parts is joined."""
        content = self.get("content") or ""
        return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)

    @property
    def images(self) -> list["PilImage"]:
        """The images in the content, as PIL images in RGB."""
        return [load_image(source_of(part)).pixels() for part in image_parts([self])]

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return self.get("tool_calls") or []


def as_messages(prompt: Prompt) -> list[Message]:
    """A string as one user message, or a list of messages checked and copied."""
    if isinstance(prompt, str):
        return [Message(role="user", content=prompt)]
    if not _are_messages(prompt):
        raise UsageError(
            f'A prompt is a string or a list of messages like {{"role": "user", "content": "Hi"}}, not {prompt!r:.80}.'
        )
    return [Message(message) for message in prompt]


def image_parts(messages: Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    contents = (message.get("content") for message in messages)
    return [part for content in contents if isinstance(content, list) for part in content if is_image_part(part)]


def text_naming_images(message: Message) -> str:
    """The message's text, with a line that says "[image]" in place of each image."""
    if not image_parts([message]):
        return message.content
    return "\n".join(IMAGE_NAME if is_image_part(part) else part.get("text", "") for part in message["content"])


def replace_images(message: Mapping[str, Any], new: Callable[[Mapping[str, Any]], Mapping[str, Any]]) -> Any:
    """The message with `new(part)` for each image part. One without images is returned as it is."""
    if not (isinstance(message, Mapping) and isinstance(parts := message.get("content"), list)):
        return message
    if not any(map(is_image_part, parts)):
        return message
    return Message(message, content=[new(part) if is_image_part(part) else part for part in parts])


def with_data_urls(message: Mapping[str, Any]) -> Any:
    """The message with each image as a data URL. This reads files, so it must not be given a client's message."""

    def embedded(part: Mapping[str, Any]) -> Mapping[str, Any]:
        is_ready = part["type"] == "image_url" and is_data_url(source_of(part))
        return part if is_ready or not _holds_image(part) else url_part(load_image(source_of(part)))

    return replace_images(message, embedded)


def with_digests(message: Mapping[str, Any]) -> Any:
    """The message as it is stored, with only the digest of each image."""
    return replace_images(
        message, lambda part: {"type": "image", "digest": digest_of(source_of(part))} if _holds_image(part) else part
    )


def _holds_image(part: Mapping[str, Any]) -> bool:
    """False for a link, a placeholder, and a stored digest."""
    return source_of(part) is not None and not is_link(part)


def _are_messages(value: object) -> bool:
    return isinstance(value, Sequence) and all(map(_is_message, value))


def _is_message(value: object) -> bool:
    return (
        isinstance(value, Mapping)
        and isinstance(value.get("role"), str)
        and isinstance(value.get("content"), str | list | None)
    )
