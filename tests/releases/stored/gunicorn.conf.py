"""gunicorn -c deploy/gunicorn.conf.py [YOUR_MODULE:app]

The choices of `headrace serve`: gevent workers, more connections than the engine admits, and `drain_timeout` seconds
for open requests at a stop or reload. Flags and the lines below override them.
"""

import os

from headrace.bridge.settings import Settings
from headrace.gateway.server import gunicorn_defaults

globals().update(gunicorn_defaults(Settings.load({})))

wsgi_app = "headrace:create_app()"
bind = "127.0.0.1:8000"
workers = int(os.environ.get("WEB_CONCURRENCY", "2"))
worker_tmp_dir = "/dev/shm"  # A worker's heartbeat is a file, and must not wait for a disk.
