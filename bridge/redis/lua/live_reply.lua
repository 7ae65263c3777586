#!lua flags=allow-oom
-- ARGV: a caller and its events, for each caller.
for i = 1, #ARGV, 2 do reply(ARGV[i], 'events', ARGV[i + 1]) end
