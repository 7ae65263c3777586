#!lua
-- ARGV: attempt, request, 1 for background, the weights that it needs if any, its call's id if any, most entries.
return submit(ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5], tonumber(ARGV[6]))
