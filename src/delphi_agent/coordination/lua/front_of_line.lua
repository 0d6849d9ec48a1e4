-- uses: clock
-- Returns the first names in line, one for each free slot. The slot of a lease that has ended is free.
local pool, line = unpack(KEYS)
local free = ARGV[1] - redis.call('ZCOUNT', pool, '(' .. digits(now), '+inf')
if free <= 0 then return {} end
return redis.call('ZRANGE', line, 0, digits(free - 1))
