import asyncio

from headrace.bridge.messages import Event, Output
from headrace.bridge.wire import Unframer
from headrace.engine.daemon import listener


class Writer:
    def __init__(self):
        self.texts, self.wrote = [], asyncio.Event()

    def is_closing(self):
        return False

    def write(self, data):
        self.texts += [[event.text for event in events] for events in Unframer(list[Event]).feed(data)]
        self.wrote.set()


def writes(*outputs, waits_for_more=False):
    async def run():
        connection = listener.Connection(None, None, writer := Writer())
        for output in outputs:
            connection._deliver(output)
            await asyncio.sleep(0)
        while waits_for_more and sum(map(len, writer.texts)) < len(outputs):
            writer.wrote.clear()
            await writer.wrote.wait()
        return writer.texts

    return asyncio.run(run())


def test_fast_steps_share_a_write_but_first_words_and_endings_leave_at_once(monkeypatch):
    monkeypatch.setattr(listener, "WRITE_EVERY_S", 1000)
    outputs = [Output(name, [1], text) for name, text in ("a1", "a2", "a3", "b4", "b5")]
    assert writes(*outputs, Output("a", [1], "6", "stop")) == [["1"], ["2", "3", "4"], ["5", "6"]]


def test_a_held_token_leaves_though_no_step_follows():
    assert writes(Output("a", [1], "1"), Output("a", [1], "2"), waits_for_more=True) == [["1"], ["2"]]
