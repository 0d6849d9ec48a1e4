-- uses: clock leases logs
local lease, fencing, stream, head_key = unpack(KEYS) -- the last two only if the holder will write a log
local earlier, claim, pool, ttl_ms, floor, slots, cursor = unpack(ARGV)

local value = redis.call('GET', lease)
if value and value ~= earlier then return {'busy'} end
if pool ~= '' then
  redis.call('ZREMRANGEBYSCORE', pool, '-inf', digits(now))
  local used = redis.call('ZCARD', pool)
  if used >= tonumber(slots) and redis.call('ZSCORE', pool, lease) then used = used - 1 end
  if used >= tonumber(slots) then return {'full'} end
end

-- The clock keeps tokens rising when the counter is lost, and the counter when the clock falls back.
local token = math.max(now, floor + 1, (redis.call('GET', fencing) or 0) + 1)
redis.call('SET', fencing, digits(token), 'PX', LOG_AGE_MS)
redis.call('SET', lease, digits(token) .. ' ' .. claim, 'PX', ttl_ms)
hold_slot(pool, lease, ttl_ms)

if not stream then return {'taken', token, 0} end
local last, highest, size, expiry_set = read_head(redis.call('GET', head_key))
local lost = last > 0 and redis.call('EXISTS', stream) == 0
if lost then last = 0 end
if lost or tonumber(cursor) > highest then -- new ids must lie above those that the holder has seen
  local head = struct.pack(HEAD, last, math.max(highest, cursor), size, expiry_set)
  redis.call('SET', head_key, head, 'PX', LOG_AGE_MS)
end
return {'taken', token, last}
