"""Puts FastAPI's validation errors into one sentence that names the field."""

from typing import Any

from fastapi.exceptions import RequestValidationError


def explain_validation_error(error: RequestValidationError) -> tuple[str, str | None]:
    """One sentence, and the field at fault."""
    faults: list[Any] = list(error.errors())
    first = faults[0]
    if first["type"] == "json_invalid":
        return f"the body is not valid JSON: {first['ctx']['error']} at character {first['loc'][1]}", None
    if first["type"] == "string_unicode" and len(first["loc"]) < 2:
        return "the body has a key that is not valid Unicode", None
    if len(first["loc"]) < 2:
        return "the body must be a JSON object, sent with Content-Type: application/json", None
    field = str(first["loc"][1])
    # A field with several allowed types has one fault for each. Those that got furthest say the most.
    placed = [(_format_path(fault, error.body), fault["msg"]) for fault in faults if fault["loc"][1] == field]
    path = max((path for path, _ in placed), key=lambda path: path.count(".") + path.count("["))
    expected = dict.fromkeys(message for place, message in placed if place == path)
    verdict = "is missing" if "Field required" in expected else f"is invalid: {'; or '.join(expected)}"
    return f"{path[1:] or field:.200} {verdict.replace('Value error, ', '')}", field


def _format_path(fault: Any, value: Any) -> str:
    """Such as `.messages[2].content`, without the names and tags of types that pydantic puts in between."""
    path, tagged = "", False
    *steps, last = fault["loc"][1:]
    for step in steps if fault["type"] == "missing" else [*steps, last]:
        if isinstance(value, dict) and step == value.get("type") and not tagged:
            tagged = True
        elif step in value if isinstance(value, dict) else isinstance(value, list) and isinstance(step, int):
            path += f"[{step}]" if isinstance(step, int) else f".{step}"
            value, tagged = value[step], False
    return f"{path}.{last}" if fault["type"] == "missing" else path
