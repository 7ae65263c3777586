#!lua
-- ARGV: how many bytes of stored work must fit, if any.
-- It writes nothing. But without flags, Redis refuses it whenever it would refuse a request.
return ARGV[1] and lack_of_room(tonumber(ARGV[1]))
