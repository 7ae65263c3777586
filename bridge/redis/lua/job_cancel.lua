#!lua flags=allow-oom
-- ARGV: id. Returns whether the job is now cancelled.
if is_job_open(ARGV[1]) then
  end_job(ARGV[1], 'cancelled')
  return 1
end
return redis.call('HGET', job_key(ARGV[1]), 'status') == 'cancelled' and 1 or 0
