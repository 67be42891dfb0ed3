"""The parts of a message's content that several APIs share. Each has the `text` that the prompt shows for it."""

# Pydantic copies mutable defaults, but ruff cannot see that these classes are pydantic models.

from collections.abc import Iterable
from typing import Literal, Protocol, Self

from pydantic import Field, model_validator

from rorqual.server.api.base.objects import ApiObject, FailFastList, TaggedUnion
from rorqual.text.chat import media
from rorqual.text.chat.conversation import Json


class HasText(Protocol):
    @property
    def text(self) -> str: ...


class TextPart(ApiObject):
    """Text. Gateways mix up the names that the APIs have for it, so every route accepts all of them."""

    type: Literal["text", "input_text", "output_text"]
    text: str


class RefusalPart(ApiObject):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class MediaPart(ApiObject):
    """An image, audio, video or a file. The model sees a placeholder, and the data is never fetched or decoded."""

    type: Literal[media.PART_TYPES]  # type: ignore[valid-type]

    @property
    def text(self) -> str:
        return media.get_placeholder(self.type)


class TextSource(ApiObject):
    type: Literal["text"]
    text: str = Field(alias="data")


class ContentSource(ApiObject):
    type: Literal["content"]
    content: str | FailFastList[TaggedUnion[TextPart | MediaPart]]

    @property
    def text(self) -> str:
        return join_text(self.content)


class FileSource(ApiObject):
    type: Literal["base64", "url", "file"]
    media_type: str = ""

    @property
    def text(self) -> str:
        return media.get_document_placeholder(self.media_type)


class Citations(ApiObject):
    enabled: bool = False


class DocumentPart(ApiObject):
    """Anthropic's `document` block. The model sees a placeholder unless the source is text."""

    type: Literal["document"]
    source: TaggedUnion[TextSource | ContentSource | FileSource]
    title: str = ""
    context: str = ""
    citations: Citations = Citations()

    @model_validator(mode="after")
    def _reject_citations(self) -> Self:
        # A placeholder has nothing to cite.
        if self.citations.enabled and not isinstance(self.source, FileSource):
            raise ValueError("citations are not supported")
        return self

    @property
    def text(self) -> str:
        return "\n\n".join(filter(None, [self.title, self.context, self.source.text]))


def build_text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def to_text_parts(content: str | Iterable[HasText]) -> list[Json]:
    """Converts content to the parts of a `Chat` message, which each chat format joins in its own way."""
    if isinstance(content, str):
        return [build_text_part(content)]
    return [build_text_part(part.text) for part in content]


def join_text(content: str | Iterable[HasText]) -> str:
    if isinstance(content, str):
        return content
    return "\n\n".join(part.text for part in content)
