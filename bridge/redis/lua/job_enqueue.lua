#!lua
-- ARGV: id, request, how long its result is kept in ms, most queued jobs.
local id, request = ARGV[1], ARGV[2]
local earlier = redis.call('HGET', job_key(id), 'request')
if earlier then return earlier == request and 'ok' or 'conflict' end
if redis.call('XLEN', jobs) >= tonumber(ARGV[4]) then return 'full' end
redis.call('HSET', job_key(id), 'v', VERSION, 'request', request, 'created_ms', now_ms, 'ttl_ms', ARGV[3])
queue_job(id, request)
return 'ok'
