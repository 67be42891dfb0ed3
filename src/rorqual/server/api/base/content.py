"""The parts of a message's content that several APIs share. Each has the `text` that the prompt shows for it."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Protocol

from pydantic import Discriminator, Field, Tag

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
    """A source of any other type, such as `base64`, `url` or `file`."""

    type: str = Field(json_schema_extra={"not": {"enum": ["text", "content"]}})
    media_type: str = ""

    @property
    def text(self) -> str:
        return media.get_document_placeholder(self.media_type)


def _get_source_tag(source: Any) -> str:
    source_type = source.get("type") if isinstance(source, dict) else None
    return str(source_type) if source_type in ("text", "content") else "file"


_DocumentSource = Annotated[
    Annotated[TextSource, Tag("text")] | Annotated[ContentSource, Tag("content")] | Annotated[FileSource, Tag("file")],
    Discriminator(_get_source_tag),
]


class Citations(ApiObject):
    enabled: bool = False


class DocumentPart(ApiObject):
    """Anthropic's `document` block. The model sees a placeholder unless the source is text."""

    type: Literal["document"]
    source: _DocumentSource
    title: str = ""
    context: str = ""
    citations: Citations = Citations()

    @property
    def asks_for_citations(self) -> bool:
        # A placeholder has nothing to cite.
        return self.citations.enabled and not isinstance(self.source, FileSource)

    @property
    def text(self) -> str:
        return "\n\n".join(filter(None, [self.title, self.context, self.source.text]))


# Every route accepts these wherever it takes a list of parts.
CommonPart = TextPart | MediaPart | DocumentPart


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
