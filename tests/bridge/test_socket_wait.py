import subprocess
import sys

import pytest

SCRIPT = """
import socket, sys, threading, time
from headrace.bridge.shared.socket_wait import open_wait

bell, ringer = socket.socketpair()
waiting = open_wait(bell)
assert type(waiting).__name__ == sys.argv[1]
for _ in range(2):  # the second connection gets the first one's descriptor
    connection, engine = socket.socketpair()
    assert waiting.wait(connection, False, 0.01) == (False, False)
    assert waiting.wait(connection, True, None) == (False, False)
    threading.Timer(0.01, ringer.send, [b"!"]).start()
    assert waiting.wait(connection, False, None) == (False, True)
    engine.send(b"token")
    assert waiting.wait(connection, True, None).has_input
    bell.recv(1), connection.recv(5)
    engine.close()
    assert waiting.wait(connection, False, None) == (True, False)
    waiting.forget()
    connection.close()
    assert waiting.wait(None, False, 0.01) == (False, False)
"""


@pytest.mark.parametrize(
    ("patch", "kind"), [("", "SocketWait"), ("import gevent.monkey; gevent.monkey.patch_all()", "GeventSocketWait")]
)
def test_a_wait_ends_for_input_room_the_bell_or_its_time(patch, kind):
    subprocess.run([sys.executable, "-P", "-c", patch + SCRIPT, kind], check=True, timeout=120)
