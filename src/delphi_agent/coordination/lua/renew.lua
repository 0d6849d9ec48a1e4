-- uses: clock leases
-- KEYS: leases. ARGV: the value, pool and time to live of each.
local held = {}
for i, lease in ipairs(KEYS) do
  local value, pool, ttl_ms = unpack(ARGV, 3 * i - 2, 3 * i)
  held[i] = redis.call('GET', lease) == value and redis.call('PEXPIRE', lease, ttl_ms) or 0
  if held[i] == 1 then hold_slot(pool, lease, ttl_ms) end
end
return held
