"""Tests that the OpenAPI document agrees with what the server accepts and returns."""

import jsonschema_rs
import pytest

QUESTION = [{"role": "user", "content": "the </think> 🐋"}]
VALID_BODIES = {
    "completions": {"prompt": "a"},
    "chat/completions": {"messages": QUESTION},
    "responses": {"input": QUESTION},
    "messages": {"messages": QUESTION, "max_tokens": 5},
}
EXTRA_FIELDS = [
    {},
    {"stream": None},
    {"unknown": None},
    {"unknown": 1},
    {"metadata": {}},
    {"top_p": 0},
    {"top_p": 0.5},
    {"n": 129},
    {"priority": 0},
    {"priority": 1},
    {"seed": "a"},
    {"stop": ""},
    {"tools": [{"type": "web_search"}]},
]


def matches_schema(document, body_spec, value):
    """Checks a JSON value against the description of a request or response body in the OpenAPI document."""
    schema = body_spec["content"]["application/json"]["schema"]
    return jsonschema_rs.is_valid(schema | {"components": document["components"]}, value)


@pytest.mark.parametrize("route", VALID_BODIES)
def test_schema_allows_exactly_the_bodies_that_the_server_accepts(scripted_v4, route):
    document = scripted_v4.http.get("/openapi.json").json()
    operation = document["paths"][f"/v1/{route}"]["post"]
    assert operation["responses"].keys() == {"200", "4XX", "503"}

    for extra_fields in EXTRA_FIELDS:
        body = VALID_BODIES[route] | extra_fields
        response = scripted_v4.post(route, **body)
        is_accepted = response.status_code == 200
        assert matches_schema(document, operation["requestBody"], body) == is_accepted, extra_fields
        if not is_accepted:
            assert matches_schema(document, operation["responses"]["4XX"], response.json()), extra_fields
