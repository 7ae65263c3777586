"""A host app with a view for each way of calling the model. A body holds the call's keywords."""

import os
import queue

from flask import Flask, Response, request

from headrace import Headrace

app = Flask(__name__)
llm = Headrace(app)
app.register_blueprint(llm.blueprint)
left_behind = []
# Every client's socket gets a number that select() cannot take.
low_descriptors = [os.open(os.devnull, os.O_RDONLY) for _ in range(1024)]


@app.post("/generate")
def generate():
    return llm.generate(**request.json).text


@app.post("/chat")
def chat():
    options = dict(request.json)
    return llm.chat(options.pop("prompt"), **options).text


@app.post("/joined")
def joined():
    return "".join(chunk.text for chunk in llm.stream(**request.json))


@app.post("/sse")
def sse():
    return llm.sse(llm.stream(**request.json))


@app.post("/generator")
def generator():
    return Response(chunk.text for chunk in llm.stream(**request.json))


@app.post("/map")
def map_():
    options = dict(request.json)
    return [answer.text for answer in llm.map([options.pop("prompt")] * 3, **options)]


@app.post("/futures")
def futures():
    submitted = [llm.submit(**request.json) for _ in range(3)]
    return [future.result().text for future in submitted]


@app.post("/leave")
def leave():
    left_behind.append(llm.submit(**request.json))
    return llm.generate(**request.json).text


@app.post("/collect")
def collect():
    return left_behind[-1].result().text


@app.post("/cancel")
def cancel():
    future = left_behind.pop()
    return {"was_open": not future.done() and future.cancel()}


@app.post("/callback")
def callback():
    """The done-callback itself calls the model."""
    answers = queue.SimpleQueue()
    llm.submit(**request.json).add_done_callback(lambda _: answers.put(llm.generate("again", max_tokens=2)))
    return {"usage": answers.get(timeout=60).usage}
