#!lua
-- ARGV: id. Returns whether the job was dead. It keeps its tokens and its seed.
local id, key = ARGV[1], job_key(ARGV[1])
if redis.call('HGET', key, 'status') ~= 'dead' then return 0 end
redis.call('PERSIST', key)
redis.call('HDEL', key, 'error', 'ended_ms')
redis.call('ZREM', dead, id)
queue_job(id, redis.call('HGET', key, 'request'))
return 1
