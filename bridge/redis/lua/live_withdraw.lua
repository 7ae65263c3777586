#!lua flags=allow-oom
-- ARGV: for each attempt its name, its entry's id, the weights that it needs if any, and 1 for background.
for i = 1, #ARGV, 4 do
  redis.call('SREM', prefix .. 'caller:' .. caller_of(ARGV[i]), ARGV[i])
  redis.call('XDEL', stream_for(ARGV[i + 2], ARGV[i + 3] == '1'), ARGV[i + 1])
  leave_line(ARGV[i])
end
