#!lua flags=allow-oom
-- ARGV: attempt and entry id, for each attempt.
for i = 1, #ARGV, 2 do
  redis.call('SREM', prefix .. 'caller:' .. caller_of(ARGV[i]), ARGV[i])
  redis.call('XDEL', live, ARGV[i + 1])
  leave_line(ARGV[i])
end
