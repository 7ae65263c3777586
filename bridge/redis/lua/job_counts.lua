#!lua flags=no-writes
-- Returns how many jobs are queued, running and dead, then how many have ever ended as completed, cancelled and dead.
local pending = redis.pcall('XPENDING', jobs, GROUP)
local num_running = pending.err and 0 or pending[1]
for _, holder in ipairs(not pending.err and pending[4] or {}) do
  if string.find(holder[1], PARKED, 1, true) == 1 then num_running = num_running - holder[2] end
end
local num_queued = math.max(0, redis.call('XLEN', jobs) - num_running)
for _, id in ipairs(redis.call('LRANGE', open_batches, 0, -1)) do
  num_queued = num_queued + redis.call('LLEN', batch_key(id) .. ':lines')
end
return {num_queued, num_running, redis.call('ZCOUNT', dead, '(' .. now_ms, '+inf'),
  unpack(redis.call('HMGET', finished, 'completed', 'cancelled', 'dead'))}
