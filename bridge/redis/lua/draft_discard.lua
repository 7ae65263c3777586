#!lua flags=allow-oom
-- ARGV: the list's name, which is that of its record and a suffix.
if redis.call('EXISTS', prefix .. string.match(ARGV[1], '^(.*):')) == 0 then redis.call('UNLINK', prefix .. ARGV[1]) end
