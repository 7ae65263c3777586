"""From the setting `bridge` to a transport. Each is imported only when it is chosen."""

from headrace.bridge.settings import Settings
from headrace.bridge.transport import Transport


def open_transport(settings: Settings) -> Transport:
    if settings.bridge == "thread":
        from headrace.bridge.thread import ThreadTransport

        return ThreadTransport(settings)
    if settings.uses_redis:
        from headrace.bridge.redis.transport import RedisTransport

        return RedisTransport(settings)
    from headrace.bridge.shared.transport import SharedTransport

    return SharedTransport(settings)
