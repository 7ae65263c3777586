#!lua
-- ARGV: the list's name, how long it is kept in s, its length so far, the bytes that its operation already holds,
-- then the entries.
-- Any other length means that this call is a repeat, or that Redis lost a part, which the list's adopter finds.
local key, num_bytes = prefix .. ARGV[1], 0
if redis.call('LLEN', key) ~= tonumber(ARGV[3]) then return end
for i = 5, #ARGV do num_bytes = num_bytes + #ARGV[i] end
local refusal = lack_of_room(num_bytes, ARGV[4])
if refusal then return refusal end
for i = 5, #ARGV do redis.call('RPUSH', key, ARGV[i]) end
redis.call('EXPIRE', key, ARGV[2])
