"""Runs a page's Python blocks in order, then the views and tests that they define.

Standard input is JSON: for each block its line and its code. The argument is the page, for tracebacks.
"""

import json
import sys

from flask import Flask

from headrace import Headrace


def call_views(app):
    """The app's own routes get a question, and a blueprint's guards a request to judge."""
    app.testing = True  # so that a view's exception is raised here
    client = app.test_client()
    for rule in app.url_map.iter_rules():
        if rule.endpoint.endswith(".openapi"):
            assert client.get(rule.rule).status_code in (200, 401), rule
        elif "." not in rule.endpoint and not rule.arguments:
            method = "POST" if "POST" in rule.methods else "GET"
            response = client.open(rule.rule, method=method, json={"question": "What is a headrace?"})
            assert response.status_code < 400 and 'data: {"error"' not in response.text, (rule, response.text)


def main(page):
    names = {"__name__": "example", "Flask": Flask, "Headrace": Headrace, "app": Flask("example"), "llm": Headrace()}
    apps = set()
    for line, code in json.load(sys.stdin):
        exec(compile("\n" * line + code, page, "exec"), names)
        apps.add(names["app"])
    for app in apps:
        call_views(app)
    for name, value in names.items():
        if name.startswith("test_"):
            value()


if __name__ == "__main__":
    main(sys.argv[1])
