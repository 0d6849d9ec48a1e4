-- A line is a sorted set of lease names, scored by the time since which each is ready.
-- ARGV: a time and a name, for each name. They are added in parts, because `unpack` has a size limit.
local line = KEYS[1]
for from = 1, #ARGV, 2000 do
  redis.call('ZADD', line, unpack(ARGV, from, math.min(from + 1999, #ARGV)))
end
redis.call('PEXPIRE', line, LINE_AGE_MS)
