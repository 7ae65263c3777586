#!lua flags=allow-oom
-- ARGV: id, whether to cancel it first. Returns its fields and values in a row.
if is_batch_open(ARGV[1]) and ARGV[2] == '1' then stop_batch(ARGV[1], 'cancelled', now_ms) end
return redis.call('HGETALL', batch_key(ARGV[1]))
