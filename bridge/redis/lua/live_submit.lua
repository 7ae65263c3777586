#!lua
-- ARGV: attempt, request, most entries (0: no limit), 1 for background.
-- Returns the entry's id, or nothing if too many wait.
local attempt, limit = ARGV[1], tonumber(ARGV[3])
local caller = prefix .. 'caller:' .. caller_of(attempt)
if redis.call('EXISTS', caller) == 0 then return redis.error_reply('EXPIRED the caller was silent for too long') end
if limit > 0 and redis.call('XLEN', live) >= limit then return false end
redis.call('SADD', caller, attempt)
return redis.call('XADD', live, '*', 'attempt', attempt, 'request', ARGV[2], 'background', ARGV[4])
