#!lua flags=allow-oom
-- ARGV: id, size.
local key = file_key(ARGV[1])
local expires_ms = redis.call('HGET', key, 'expires_ms')
if expires_ms then redis.call('SET', key .. ':bytes', ARGV[2], 'PXAT', expires_ms) end
