#!lua flags=allow-oom
-- ARGV: consumer, then for each job: id, delivery, prompt tokens, cached tokens, new tokens, new text, a new part if
-- any, reasoning tokens so far, the stop string if any, status, and the finish reason or the error.
-- A consumer that no longer holds a job writes nothing of it; those ids are returned.
local consumer, lost = ARGV[1], {}
for i = 2, #ARGV, 11 do
  local id, delivery, prompt_tokens, cached_tokens, tokens, text, part, reasoning_tokens, stop_string, status, ending =
    unpack(ARGV, i, i + 10)
  local key = job_key(id)
  if holds_job(id, consumer, delivery) then
    if tokens ~= '' or status == 'completed' then -- an echo may be the whole answer
      local stored = redis.call('HMGET', key, 'tokens', 'text')
      redis.call('HSET', key, 'tokens', stored[1] and stored[1] .. ' ' .. tokens or tokens,
        'text', (stored[2] or '') .. text, 'prompt_tokens', prompt_tokens, 'fruitless', 0)
      -- Only at the start: a job that goes on finds the prompt that it computed itself.
      if not stored[1] and cached_tokens ~= '0' then redis.call('HSET', key, 'cached_tokens', cached_tokens) end
      if part ~= '' then
        redis.call('HSET', key, 'v', VERSION_WITH_PARTS, 'part:' .. redis.call('HINCRBY', key, 'parts', 1) - 1, part)
      end
      if reasoning_tokens ~= '0' then redis.call('HSET', key, 'reasoning_tokens', reasoning_tokens) end
      if stop_string ~= '' then redis.call('HSET', key, 'stop_string', stop_string) end
    end
    if status ~= 'running' then end_job(id, status, status == 'dead' and 'error' or 'finish_reason', ending) end
  else
    table.insert(lost, id)
  end
end
return lost
