#!lua
-- ARGV: id, how long it is kept in ms, the number of chunks sent, then its fields. Returns whether all are there.
if redis.call('LLEN', file_key(ARGV[1]) .. ':data') ~= tonumber(ARGV[3]) then return 0 end
publish_file(ARGV[1], now_ms + ARGV[2], unpack(ARGV, 4))
return 1
