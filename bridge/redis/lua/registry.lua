#!lua flags=no-writes
-- Returns the number of live requests that no consumer holds, then each consumer's name and status.
local result = {redis.call('XLEN', live) + redis.call('ZCARD', line)}
for _, weights in ipairs(redis.call('ZRANGE', awaited_weights, 0, -1)) do
  result[1] = result[1] + redis.call('XLEN', stream_for(weights, false)) + redis.call('XLEN', stream_for(weights, true))
end
for _, name in ipairs(redis.call('ZRANGE', consumers, '(' .. now_ms, '+inf', 'BYSCORE')) do
  local status = redis.call('HGET', statuses, name)
  if status then table.insert(result, {name, status}) end
end
return result
