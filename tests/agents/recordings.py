"""Stores the requests of a real client in a small file, without its prose or anything from this machine.

A recording is JSON. Agents resend their history, so `shared` holds each distinct message and tool once, and the
bodies in `requests` list their indices.
"""

import json
import re
from dataclasses import asdict
from pathlib import Path

from tests.agents.agents import SUBTASK_RESULT, SUMMARY

RECORDINGS_FOLDER = Path(__file__).parent / "recordings"
FILLER = re.compile(r"Text \d+\.")

_SHARED_FIELDS = ("messages", "input", "tools")
# The other headers describe the machine, the connection or the session, and the server reads none of them.
_KEPT_HEADERS = ("accept", "anthropic-beta", "anthropic-version", "content-type", "x-codex-beta-features")
_MAX_KEPT_TEXT_LEN = 100
_MAX_KEPT_SENTENCE_LEN = 40  # The tests' own sentences are shorter.
# These values are no prose, however long they are.
_DATA_KEYS = ("arguments", "cmd", "data", "image_url", "pattern", "url")
_KEPT_PHRASES = (SUBTASK_RESULT, SUMMARY)  # The tests' own words survive inside an agent's prose.
_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<![0-9a-f])[0-9a-f]{24,64}\b|(?<=ses_)\w{26}")
_USER_ID = re.compile(r"(?<=/tmp/claude)-\d+")


class Scrubber:
    """Replaces paths, ids and prose. Equal values get equal replacements, and different values get different ones."""

    def __init__(self, workspace_folder):
        self._workspace_folder = str(workspace_folder)
        self._numbers_by_id = {}
        self._numbers_by_text = {}

    def scrub(self, value, key=None):
        if isinstance(value, dict):
            return {name: self.scrub(item, name) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.scrub(item, key) for item in value]
        if not isinstance(value, str):
            return value

        text = value.replace(self._workspace_folder, "")
        text = _USER_ID.sub("", text)
        text = _ID.sub(self._replace_id, text)
        is_description = key == "description" and " " in text
        is_sentence = text.endswith(".") and len(text) > _MAX_KEPT_SENTENCE_LEN
        is_long = len(text) > _MAX_KEPT_TEXT_LEN and key not in _DATA_KEYS
        return self._replace_text(text) if is_description or is_sentence or is_long else text

    def _replace_id(self, match):
        number = self._numbers_by_id.setdefault(match[0], len(self._numbers_by_id))
        return f"id{number}"

    def _replace_text(self, text):
        number = self._numbers_by_text.setdefault(text, len(self._numbers_by_text))
        return " ".join([f"Text {number}.", *(phrase for phrase in _KEPT_PHRASES if phrase in text)])


def write_recording(name, exchanges, workspace_folder):
    scrubber = Scrubber(workspace_folder)
    indices_by_json = {}
    requests = []
    for exchange in exchanges:
        body = scrubber.scrub(exchange.body)
        for field in _find_shared_fields(body):
            body[field] = [indices_by_json.setdefault(_to_json(item), len(indices_by_json)) for item in body[field]]
        request = {
            "method": exchange.method,
            "path": exchange.path,
            "headers": {name: exchange.headers[name] for name in _KEPT_HEADERS if name in exchange.headers},
            "body": body,
            "status": exchange.status,
            "exceeds_context": exchange.exceeds_context,
            "reply": scrubber.scrub(asdict(exchange.reply)) if exchange.reply else None,
        }
        requests.append(_to_json(request))

    # With one entry to a line, a new version of a client gives a readable diff.
    shared_lines = ",\n".join(indices_by_json)
    request_lines = ",\n".join(requests)
    text = f'{{"shared": [\n{shared_lines}\n], "requests": [\n{request_lines}\n]}}\n'
    (RECORDINGS_FOLDER / f"{name}.json").write_text(text)


def read_recording(path):
    """Returns the requests of a recording, with their whole bodies."""
    recording = json.loads(path.read_text())
    for request in recording["requests"]:
        body = request["body"]
        for field in _find_shared_fields(body):
            body[field] = [recording["shared"][index] for index in body[field]]
    return recording["requests"]


def _find_shared_fields(body):
    return [field for field in _SHARED_FIELDS if body and isinstance(body.get(field), list)]


def _to_json(value):
    return json.dumps(value, separators=(",", ":"))
