#!lua flags=allow-oom
-- ARGV: consumer, then the jobs that are not to blame for this.
-- Callers and other consumers then take over its work at once.
redis.call('ZREM', consumers, ARGV[1])
redis.call('HDEL', statuses, ARGV[1])
redis.call('DEL', prefix .. 'receipt:' .. ARGV[1])
for i = 2, #ARGV do
  if is_job_open(ARGV[i]) then redis.call('HSET', job_key(ARGV[i]), 'fruitless', 0) end
end
