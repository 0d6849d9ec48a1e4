-- Stores the proposed epoch, unless another node has replaced the one that the caller saw.
-- Returns the epoch that is stored now, and refreshes its expiry.
local key, seen, proposed = KEYS[1], ARGV[1], ARGV[2]
local epoch = redis.call('GET', key)
if not epoch or (epoch == seen and epoch ~= proposed) then
  epoch = proposed
  redis.call('SET', key, epoch)
end
redis.call('PEXPIRE', key, LOG_AGE_MS)
return epoch
