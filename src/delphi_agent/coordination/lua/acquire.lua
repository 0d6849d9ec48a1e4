-- uses: clock leases head
-- Returns {'busy'}, {'full'}, or {'taken', the fencing token, the epoch, the log's last tick}.
-- `earlier` is the value that the lease has if the caller holds it already.
local lease, fencing, stream, head_key = unpack(KEYS) -- the last two only if the holder will write a log
local earlier, claim, pool, ttl_ms, floor, slots, cursor, line, name = unpack(ARGV)

local value = redis.call('GET', lease)
if value and value ~= earlier then return {'busy'} end
if pool ~= '' then
  redis.call('ZREMRANGEBYSCORE', pool, '-inf', digits(now))
  local before = redis.call('ZCARD', pool) -- how many others have a slot, or are due one first
  if value and redis.call('ZSCORE', pool, lease) then
    before = before - 1 -- the holder is taking its own lease again, so it skips the line
  else
    -- A slot under this name without a lease is left over from an evicted lease key.
    before = before - redis.call('ZREM', pool, lease)
    before = before + (redis.call('ZRANK', line, name) or redis.call('ZCARD', line))
  end
  if before >= tonumber(slots) then return {'full'} end
  redis.call('ZREM', line, name)
end

-- Tokens must always rise. The clock ensures that if the counter is lost, and the counter if the clock is set back.
local token = math.max(now, floor + 1, (redis.call('GET', fencing) or 0) + 1)
redis.call('SET', fencing, digits(token), 'PX', LOG_AGE_MS)
redis.call('SET', lease, digits(token) .. ' ' .. claim, 'PX', ttl_ms)
hold_slot(pool, lease, ttl_ms)

if not stream then return {'taken', token, epoch, 0} end
local last, highest, size, expiry_set, written_in = read_head(redis.call('GET', head_key))
local lost = last > 0 and redis.call('EXISTS', stream) == 0 -- Redis evicted the stream but kept its head
if lost then last = 0 end
if lost or tonumber(cursor) > highest then -- new ids must lie above those that the holder has seen
  local head = struct.pack(HEAD, last, math.max(highest, cursor), size, expiry_set, written_in)
  redis.call('SET', head_key, head, 'PX', LOG_AGE_MS)
end
return {'taken', token, epoch, last}
