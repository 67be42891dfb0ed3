"""Replaces images, audio, video and files with visible placeholders. Their data is never fetched or decoded.

An agent resends its whole history on every turn, so refusing one screenshot would end its conversation. The words for
images and documents are those of DeepSeek's hosted API.
"""

import logging
from functools import cache

logger = logging.getLogger(__name__)

_PLACEHOLDERS = {
    **dict.fromkeys(
        ("image", "image_url", "image_file", "image_embeds", "input_image", "output_image", "computer_screenshot"),
        "[Unsupported Image]",
    ),
    **dict.fromkeys(("audio", "audio_url", "audio_embeds", "input_audio", "output_audio"), "[Unsupported Audio]"),
    **dict.fromkeys(("video", "video_url", "input_video", "input_video_reference"), "[Unsupported Video]"),
    **dict.fromkeys(("file", "input_file", "container_upload"), "[Unsupported Document]"),
}
PART_TYPES = tuple(_PLACEHOLDERS)  # A content part holds media if its `type` is one of these, in any of the APIs.


def get_placeholder(part_type: str) -> str:
    """Returns the text that stands for a content part whose type is among `PART_TYPES`."""
    _warn_once()
    return _PLACEHOLDERS[part_type]


def get_document_placeholder(media_type: str | None) -> str:
    """Returns the text that stands for a `document` block of the Messages API."""
    _warn_once()
    return f"[Unsupported document type: {media_type or 'unknown'}]"


@cache
def _warn_once() -> None:
    logger.warning("A request holds an image or other media. The model reads only text, so it sees a placeholder")
