#!lua flags=allow-oom
-- ARGV: consumer, how many it can start, how many of those may be background, how many it can check.
-- Returns the entries left, and {attempt, request, whether to start it} for each claim.
-- A new request is started at once only if nobody is in line before it; otherwise it is checked, and joins the line.
local consumer, room, background_room, claimed = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3]), {}
if not is_alive(consumer) then return redis.error_reply('EXPIRED this consumer was silent for too long') end

local function claim(attempt, request, is_background)
  if not (attempt and request and is_wanted(attempt)) then return end
  local may_start = room > 0 and (background_room > 0 or not is_background)
  reply(caller_of(attempt), 'attempt', attempt, 'holder', consumer)
  table.insert(claimed, {attempt, request, may_start and 1 or 0})
  if may_start then room, background_room = room - 1, background_room - 1 end
end

local function claim_from_line(is_background)
  local from, to = is_background and BACKGROUND or '-inf', is_background and '+inf' or BACKGROUND
  while room > 0 and (background_room > 0 or not is_background) do
    local first = redis.call('ZRANGE', line, from, to, 'BYSCORE', 'LIMIT', 0, 1)[1]
    if not first then return end
    claim(first, leave_line(first), is_background)
  end
end

claim_from_line(false)
claim_from_line(true)
-- Among several consumers, a full one gives the others a moment to start a request before it checks it.
local newest = (room > 0 or redis.call('ZCARD', consumers) == 1) and '+' or string.format('%d', now_ms - 50)
local count = room > 0 and room or tonumber(ARGV[4])
for _, entry in ipairs(count > 0 and redis.call('XRANGE', live, '-', newest, 'COUNT', count) or {}) do
  redis.call('XDEL', live, entry[1])
  local fields = as_table(entry[2])
  claim(fields.attempt, fields.request, fields.background == '1')
end
return {redis.call('XLEN', live), claimed}
