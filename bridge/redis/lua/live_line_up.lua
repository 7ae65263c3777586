#!lua flags=allow-oom
-- ARGV: attempt, request, its order, its tokens, most requests and most tokens in line (0: no limit), the events
-- that say it is accepted, 1 for background. Returns the limit that refuses it, if any.
local attempt, num_tokens, max_requests, max_tokens = ARGV[1], tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6])
if not is_wanted(attempt) then return false end
local is_background = ARGV[8] == '1' -- which counts against no limit of the others
local num_ahead = redis.call('ZCOUNT', line, '-inf', is_background and '+inf' or BACKGROUND)
if is_background then num_tokens = 0 end
local ahead = tonumber(redis.call('HGET', lined, 'tokens')) or 0
if max_requests > 0 and num_ahead >= max_requests then return {'requests', ahead} end
if max_tokens > 0 and ahead > 0 and ahead + num_tokens > max_tokens then return {'tokens', ahead} end
redis.call('ZADD', line, ARGV[3] + (is_background and BACKGROUND or 0), attempt)
redis.call('HSET', lined, attempt, ARGV[2], attempt .. ':tokens', num_tokens)
redis.call('HINCRBY', lined, 'tokens', num_tokens)
reply(caller_of(attempt), 'attempt', attempt, 'holder', '', 'events', ARGV[7])
return false
