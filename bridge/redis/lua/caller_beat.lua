#!lua flags=allow-oom
-- ARGV: caller, lease in ms, the last reply read ('' for a new caller).
local caller = prefix .. 'caller:' .. ARGV[1]
if ARGV[3] == '' then
  redis.call('SADD', caller, '')
else
  redis.call('XTRIM', prefix .. 'replies:' .. ARGV[1], 'MINID', ARGV[3])
end
if redis.call('PEXPIRE', caller, ARGV[2]) == 0 then
  return redis.error_reply('EXPIRED the caller was silent for too long')
end
