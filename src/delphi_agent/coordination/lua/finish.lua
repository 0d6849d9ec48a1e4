-- uses: clock leases logs
local lease, ending, stream, head_key = unpack(KEYS)
local origin, run_id, count, packed = unpack(ARGV)

local value, last, head = unpack(redis.call('MGET', lease, ending, head_key))
local previous = -1
if not last then
  previous, last = write(stream, head_key, head, 0, tonumber(count), packed, origin)
  redis.call('SET', ending, digits(last), 'PX', LOG_AGE_MS)
end
local holder, pool = holder_and_pool(value)
if holder == run_id then free(lease, pool) end
return {previous, tonumber(last)}
