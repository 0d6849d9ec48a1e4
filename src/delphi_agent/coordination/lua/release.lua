-- uses: clock leases
local lease = KEYS[1]
local value, pool = unpack(ARGV)
if redis.call('GET', lease) == value then free(lease, pool) end
