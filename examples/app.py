"""A plain Flask app with a model in it. However many threads and workers serve it, they share one engine.

flask --app examples/app.py run
gunicorn --chdir examples -w 4 -k gevent -b 127.0.0.1:5000 app:app

curl 127.0.0.1:5000/ask --json '{"question": "What is a headrace?"}'
"""

import os

from flask import Flask, Response, request

from headrace import Headrace

app = Flask(__name__)
llm = Headrace(app, model=os.environ.get("HEADRACE_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct"))
app.register_blueprint(llm.blueprint, url_prefix="/llm")


@app.post("/ask")
def ask() -> dict[str, str]:
    return {"answer": llm.chat(request.get_json()["question"], max_tokens=64, temperature=0).text}


@app.post("/ask/stream")
def ask_stream() -> Response:
    messages = [{"role": "user", "content": request.get_json()["question"]}]
    return llm.sse(llm.stream(messages, max_tokens=256))
