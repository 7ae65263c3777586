"""For gunicorn configuration files, which users have copied from deploy/. It must load no Flask."""

from headrace.gateway.serve.server import gunicorn_defaults

__all__ = ["gunicorn_defaults"]
