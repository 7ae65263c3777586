#!lua flags=allow-oom
-- ARGV: id, size.
local expires_ms = redis.call('HGET', file_key(ARGV[1]), 'expires_ms')
if expires_ms then redis.call('SET', size_key(ARGV[1]), ARGV[2], 'PXAT', expires_ms) end
