-- uses: clock
-- A sorted set of "<origin><store id>" for the live nodes, by when each counts as dead.
-- Returns 0, and leaves this node out, if one of them has another store.
local nodes = KEYS[1]
local origin, store, ttl_ms = unpack(ARGV)

redis.call('ZREMRANGEBYSCORE', nodes, '-inf', digits(now))
local other = redis.call('ZRANGE', nodes, 0, 0)[1]
if other and other:sub(#origin + 1) ~= store then return 0 end
redis.call('ZADD', nodes, digits(now + ttl_ms * 1000), origin .. store)
redis.call('PEXPIRE', nodes, ttl_ms)
return 1
