-- Put before every script. KEYS[1] is the prefix of one queue's keys.
local prefix = KEYS[1]
local jobs, dead, finished = prefix .. 'jobs', prefix .. 'dead', prefix .. 'finished'
local live, line, lined = prefix .. 'live', prefix .. 'line', prefix .. 'lined'
local consumers, statuses = prefix .. 'consumers', prefix .. 'statuses'
local GROUP, VERSION = 'engines', '1'
local VERSION_WITH_PARTS = '2' -- only where there are some, so that the release before can read all else
local BACKGROUND = 1e11 -- added to a request's order, which puts it behind all others
local REPLY_TTL_MS = 60000

local clock = redis.call('TIME')
local now_ms = clock[1] * 1000 + math.floor(clock[2] / 1000)

local function as_table(pairs_in_a_row)
  local fields = {}
  for i = 1, #pairs_in_a_row, 2 do fields[pairs_in_a_row[i]] = pairs_in_a_row[i + 1] end
  return fields
end

local function is_alive(consumer)
  return (tonumber(redis.call('ZSCORE', consumers, consumer)) or 0) > now_ms
end

-- Live requests. An attempt is "CALLER.NUMBER", and is wanted for as long as its caller's set holds it.

local function caller_of(attempt) return string.match(attempt, '^[^.]*') end

local function is_wanted(attempt)
  return redis.call('SISMEMBER', prefix .. 'caller:' .. caller_of(attempt), attempt) == 1
end

local function reply(caller, ...)
  if redis.call('EXISTS', prefix .. 'caller:' .. caller) == 1 then
    redis.call('XADD', prefix .. 'replies:' .. caller, '*', ...)
    redis.call('PEXPIRE', prefix .. 'replies:' .. caller, REPLY_TTL_MS)
  end
end

local function leave_line(attempt)
  if redis.call('ZREM', line, attempt) == 0 then return nil end
  local request, num_tokens = unpack(redis.call('HMGET', lined, attempt, attempt .. ':tokens'))
  redis.call('HDEL', lined, attempt, attempt .. ':tokens')
  redis.call('HINCRBY', lined, 'tokens', 0 - tonumber(num_tokens or 0))
  if redis.call('ZCARD', line) == 0 then redis.call('DEL', lined) end
  return request
end

-- Jobs

local function job_key(id) return prefix .. 'job:' .. id end

local function holds_job(id, consumer, delivery)
  local job = redis.call('HMGET', job_key(id), 'status', 'owner', 'delivery')
  return job[1] == 'running' and job[2] == consumer and job[3] == delivery
end

local function drop_entry(entry)
  redis.pcall('XACK', jobs, GROUP, entry)
  redis.call('XDEL', jobs, entry)
end

local function queue_job(id, request, ...)
  local entry = redis.call('XADD', jobs, '*', 'v', VERSION, 'id', id, 'request', request, ...)
  redis.call('HSET', job_key(id), 'status', 'queued', 'entry', entry, 'fruitless', 0)
end

local end_batch_line -- defined in batches.lua

local function end_job(id, status, ...)
  local key = job_key(id)
  local entry, ttl_ms = unpack(redis.call('HMGET', key, 'entry', 'ttl_ms'))
  drop_entry(entry)
  redis.call('HSET', key, 'status', status, 'ended_ms', now_ms, ...)
  redis.call('HINCRBY', finished, status, 1)
  if redis.call('HEXISTS', key, 'batch') == 1 then return end_batch_line(id) end
  redis.call('PEXPIRE', key, ttl_ms)
  if status == 'dead' then
    redis.call('ZADD', dead, now_ms + ttl_ms, id)
    if redis.call('PTTL', dead) < tonumber(ttl_ms) then redis.call('PEXPIRE', dead, ttl_ms) end
  end
end
