#!lua flags=allow-oom
-- ARGV: consumer, its weights, how many it can start, how many of those may be background, how many it can check.
-- If it holds choices of calls, then also: how many it can start for calls that have less than their share, how many
-- of those may be of one call, and the id and that number for each call that it holds.
-- Returns the entries left, and {attempt, request, whether to start it} for each claim.
-- A new request is started at once only if nobody is in line before it; otherwise it is checked, and joins the line.
local consumer, weights, claimed = ARGV[1], ARGV[2], {}
local room, background_room = tonumber(ARGV[3]), tonumber(ARGV[4])
if not is_alive(consumer) then return redis.error_reply('EXPIRED this consumer was silent for too long') end

local function has_room(is_background) return room > 0 and (background_room > 0 or not is_background) end

local function claim(attempt, request, may_start)
  if not (attempt and request and is_wanted(attempt)) then return end
  reply(caller_of(attempt), 'attempt', attempt, 'holder', consumer)
  table.insert(claimed, {attempt, request, may_start and 1 or 0})
  if may_start then room, background_room = room - 1, background_room - 1 end
  return true
end

-- These two pass the choices of larger calls, and the engine lets what they claim displace such choices.
local share_room, first_quota, quotas = tonumber(ARGV[6] or 0), tonumber(ARGV[7] or 0), {}
for i = 8, #ARGV, 2 do quotas['call:' .. ARGV[i]] = tonumber(ARGV[i + 1]) end

local function claim_shares_of_begun()
  local stream, from = stream_for(weights, false), '-'
  while weights ~= '' and share_room > 0 do
    local entry = redis.call('XRANGE', stream, from, '+', 'COUNT', 1)[1]
    if not entry then return end
    from = '(' .. entry[1]
    local fields = as_table(entry[2])
    local call = (fields.call or '') ~= '' and 'call:' .. fields.call or fields.attempt
    local quota = quotas[call] or first_quota
    if quota > 0 then
      redis.call('XDEL', stream, entry[1])
      if claim(fields.attempt, fields.request, true) then quotas[call], share_room = quota - 1, share_room - 1 end
    end
  end
end

local function claim_shares_of_line()
  local num_eligible = redis.call('ZCOUNT', line, '-inf', BACKGROUND)
  for call, quota in pairs(quotas) do
    if quota <= 0 then num_eligible = num_eligible - count_of_call(call, 'requests') end
  end
  local place = 0
  while share_room > 0 and num_eligible > 0 do
    local attempts = redis.call('ZRANGE', line, '-inf', BACKGROUND, 'BYSCORE', 'LIMIT', place, 64)
    if #attempts == 0 then return end
    for _, attempt in ipairs(attempts) do
      local call = redis.call('HGET', lined, attempt .. ':call') or attempt
      local quota = quotas[call] or first_quota
      if quota <= 0 then
        place = place + 1
      elseif claim(attempt, leave_line(attempt), true) then
        quotas[call], share_room, num_eligible = quota - 1, share_room - 1, num_eligible - 1
        if quota == 1 then num_eligible = num_eligible - count_of_call(call, 'requests') end
        if share_room == 0 or num_eligible <= 0 then return end
      end
    end
  end
end

local function claim_begun(is_background)
  local stream = stream_for(weights, is_background)
  while weights ~= '' and has_room(is_background) do
    local entry = redis.call('XRANGE', stream, '-', '+', 'COUNT', 1)[1]
    if not entry then return end
    redis.call('XDEL', stream, entry[1])
    local fields = as_table(entry[2])
    claim(fields.attempt, fields.request, true)
  end
end

local function claim_from_line(is_background)
  local from, to = is_background and BACKGROUND or '-inf', is_background and '+inf' or BACKGROUND
  while has_room(is_background) do
    local first = redis.call('ZRANGE', line, from, to, 'BYSCORE', 'LIMIT', 0, 1)[1]
    if not first then return end
    claim(first, leave_line(first), true)
  end
end

claim_shares_of_begun()
claim_shares_of_line()
claim_begun(false)
claim_from_line(false)
claim_begun(true)
claim_from_line(true)
-- Among several consumers, a full one gives the others a moment to start a request before it checks it.
local newest = (room > 0 or redis.call('ZCARD', consumers) == 1) and '+' or string.format('%d', now_ms - 50)
local count = room > 0 and room or tonumber(ARGV[5])
for _, entry in ipairs(count > 0 and redis.call('XRANGE', live, '-', newest, 'COUNT', count) or {}) do
  redis.call('XDEL', live, entry[1])
  local fields = as_table(entry[2])
  claim(fields.attempt, fields.request, has_room(fields.background == '1'))
end
needs_receipt = #claimed > 0
return {redis.call('XLEN', live), claimed}
