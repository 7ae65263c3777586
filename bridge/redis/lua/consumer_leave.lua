#!lua flags=allow-oom
-- ARGV: consumer. Callers and other consumers then take over its work at once.
redis.call('ZREM', consumers, ARGV[1])
redis.call('HDEL', statuses, ARGV[1])
