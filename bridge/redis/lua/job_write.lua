#!lua flags=allow-oom
-- ARGV: consumer, then for each job: id, delivery, prompt tokens, new tokens, new text, status, and the finish
-- reason or the error. A consumer that no longer holds a job writes nothing of it; those ids are returned.
local consumer, lost = ARGV[1], {}
for i = 2, #ARGV, 7 do
  local id, delivery, prompt_tokens, tokens, text, status, ending = unpack(ARGV, i, i + 6)
  local key = job_key(id)
  if holds_job(id, consumer, delivery) then
    if tokens ~= '' then
      local stored = redis.call('HMGET', key, 'tokens', 'text')
      redis.call('HSET', key, 'tokens', stored[1] and stored[1] .. ' ' .. tokens or tokens,
        'text', (stored[2] or '') .. text, 'prompt_tokens', prompt_tokens, 'fruitless', 0)
    end
    if status ~= 'running' then end_job(id, status, status == 'dead' and 'error' or 'finish_reason', ending) end
  else
    table.insert(lost, id)
  end
end
return lost
