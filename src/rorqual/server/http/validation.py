"""Condenses FastAPI's list of validation errors into one sentence that names the field."""

from typing import Any

from fastapi.exceptions import RequestValidationError


def explain_validation_error(error: RequestValidationError) -> tuple[str, str | None]:
    """Returns a message about the first invalid field, and the name of that top-level field."""
    # Each detail's `loc` is a path that starts with "body", or with "query" for a query parameter.
    details: list[Any] = list(error.errors())
    first = details[0]
    if first["type"] == "json_invalid":
        return f"the body is not valid JSON: {first['ctx']['error']} at character {first['loc'][1]}", None
    if len(first["loc"]) < 2:
        if first["type"] == "string_unicode":
            return "the body has a key that is not valid Unicode", None
        return "the body must be a JSON object, sent with Content-Type: application/json", None

    field = str(first["loc"][1])
    messages_by_path: dict[str, list[str]] = {}
    for detail in details:
        if detail["loc"][1] == field:
            messages_by_path.setdefault(_format_path(detail, error.body), []).append(detail["msg"])

    # A union has an error for each of its members. The member that matched deepest is the one that the client meant.
    deepest_path = max(messages_by_path, key=lambda path: path.count(".") + path.count("["))
    unique_messages = list(dict.fromkeys(messages_by_path[deepest_path]))
    location = deepest_path[1:] or field
    if "Field required" in unique_messages:
        return f"{location:.200} is missing", field
    reasons = "; or ".join(unique_messages).replace("Value error, ", "")
    return f"{location:.200} is invalid: {reasons}", field


def _format_path(detail: Any, body: Any) -> str:
    """Formats an error's location as a path such as `.messages[2].content`.

    Pydantic's location also has the names and tags of union members. To drop those, this follows the location through
    the body, and keeps only the steps that exist there.
    """
    steps = list(detail["loc"][1:])
    missing_key = f".{steps.pop()}" if detail["type"] == "missing" else ""

    path = ""
    value = body
    has_skipped_tag = False
    for step in steps:
        if isinstance(value, dict):
            # A tag can also be a key, as in {"type": "text", "text": ...}. The first such step is the tag.
            if step == value.get("type") and not has_skipped_tag:
                has_skipped_tag = True
                continue
            exists_in_body = step in value
        else:
            exists_in_body = isinstance(value, list) and isinstance(step, int)

        if exists_in_body:
            path += f"[{step}]" if isinstance(step, int) else f".{step}"
            value = value[step]
            has_skipped_tag = False
    return path + missing_key
