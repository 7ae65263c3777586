#!lua flags=allow-oom
-- ARGV: consumer, how many it can start, how many it can check. Returns {attempt, request, whether to start it}.
-- A new request is started at once only if nobody is in line; otherwise it is checked, and joins the line.
local consumer, room, claimed = ARGV[1], tonumber(ARGV[2]), {}
if not is_alive(consumer) then return redis.error_reply('EXPIRED this consumer was silent for too long') end

local function claim(attempt, request)
  if not (attempt and request and is_wanted(attempt)) then return end
  reply(caller_of(attempt), 'attempt', attempt, 'holder', consumer)
  table.insert(claimed, {attempt, request, room > 0 and 1 or 0})
  room = room - 1
end

while room > 0 do
  local first = redis.call('ZRANGE', line, 0, 0)[1]
  if not first then break end
  claim(first, leave_line(first))
end
-- Among several consumers, a full one gives the others a moment to start a request before it checks it.
local newest = (room > 0 or redis.call('ZCARD', consumers) == 1) and '+' or string.format('%d', now_ms - 50)
local count = room > 0 and room or tonumber(ARGV[3])
for _, entry in ipairs(count > 0 and redis.call('XRANGE', live, '-', newest, 'COUNT', count) or {}) do
  redis.call('XDEL', live, entry[1])
  local fields = as_table(entry[2])
  claim(fields.attempt, fields.request)
end
return {redis.call('XLEN', live), claimed}
