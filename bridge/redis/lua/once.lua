-- Put after every script, whose body is `main`. It lets a sender repeat a call whose reply was lost.
-- KEYS[2] holds the number and the result of the sender's last call. ARGV ends with this call's number, that of the
-- last one which is known to have run, and how long the receipt is kept in ms.
local receipt = KEYS[2]
if not receipt then return main() end
local ttl_ms = table.remove(ARGV)
local confirmed = tonumber(table.remove(ARGV))
local number = tonumber(table.remove(ARGV))
local last = tonumber(redis.call('HGET', receipt, 'number')) or 0
if last == number then return cmsgpack.unpack(redis.call('HGET', receipt, 'result')) end
if last < confirmed or last > number then
  return redis.error_reply('EXPIRED Redis has lost earlier writes, or their sender was silent for too long')
end
local result = main() or false
if not needs_receipt or (type(result) == 'table' and result.err) then return result end
redis.call('HSET', receipt, 'number', number, 'result', cmsgpack.pack(result))
redis.call('PEXPIRE', receipt, ttl_ms)
return result
