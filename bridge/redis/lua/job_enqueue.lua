#!lua
-- ARGV: id, request, how long its result is kept in ms, most queued jobs, the id of the HTTP request if any.
local id, request = ARGV[1], ARGV[2]
local earlier = redis.call('HGET', job_key(id), 'request')
if earlier then return earlier == request and 'ok' or 'conflict' end
if redis.call('XLEN', jobs) >= tonumber(ARGV[4]) then return 'full' end
redis.call('HSET', job_key(id), 'v', VERSION, 'request', request, 'created_ms', now_ms, 'ttl_ms', ARGV[3])
if ARGV[5] ~= '' then redis.call('HSET', job_key(id), 'request_id', ARGV[5]) end
queue_job(id, request)
return 'ok'
