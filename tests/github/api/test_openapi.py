"""The check of the fake's traffic can fail."""

import pytest

from support.fake_github import api, openapi

pytestmark = pytest.mark.skipif(not openapi.description(), reason="needs `make openapi`")
STATUS = "/repos/{owner}/{repo}/statuses/{sha}"
PULLS = "/repos/{owner}/{repo}/pulls"


def test_every_route_is_githubs():
    paths = openapi.description()["paths"]
    assert [(verb, path) for verb, path, *_ in api.ROUTES if verb.lower() not in paths.get(path, {})] == []


@pytest.mark.parametrize("body", [None, {}, {"state": "green"}, {"state": "success", "colour": "green"}])
def test_a_wrong_body_is_caught(body):
    assert openapi.check_request("POST", STATUS, {}, body)


@pytest.mark.parametrize("query", [{"branch": "main"}, {"state": "ajar"}])
def test_a_wrong_query_is_caught(query):
    assert openapi.check_request("GET", PULLS, query, None)


@pytest.mark.parametrize(("status", "body"), [(201, []), (200, [{"number": "1"}]), (200, [{"head": {"commit": "a"}}])])
def test_a_wrong_response_is_caught(status, body):
    assert openapi.check_response("GET", PULLS, status, body)
