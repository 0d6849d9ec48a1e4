-- A lease's value is "<token> <claim>", and a claim is the JSON [holder, node, key of the pool or ""].
-- A pool is a sorted set of lease keys, scored by when each ends, so a dead node's slots free themselves.

local function holder_and_pool(value)
  if not value then return end
  local claim = cjson.decode(value:match(' (.*)'))
  return claim[1], claim[3]
end

local function hold_slot(pool, lease, ttl_ms)
  if pool == '' then return end
  redis.call('ZADD', pool, digits(now + ttl_ms * 1000), lease)
  if redis.call('PTTL', pool) < tonumber(ttl_ms) then redis.call('PEXPIRE', pool, ttl_ms) end
end

local function free(lease, pool)
  redis.call('DEL', lease)
  if pool ~= '' then redis.call('ZREM', pool, lease) end
end
