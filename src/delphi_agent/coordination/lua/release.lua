-- uses: clock leases
-- Frees a lease that is still held. Returns 1 if that freed a slot for which somebody is in line.
local lease = KEYS[1]
local value, pool, line = unpack(ARGV)
if redis.call('GET', lease) ~= value then return 0 end
free(lease, pool)
return pool ~= '' and redis.call('EXISTS', line) or 0
