#!lua flags=allow-oom
-- ARGV: id. Returns whether the job is now cancelled.
local status = redis.call('HGET', job_key(ARGV[1]), 'status')
if status == 'queued' or status == 'running' then
  end_job(ARGV[1], 'cancelled')
  return 1
end
return status == 'cancelled' and 1 or 0
