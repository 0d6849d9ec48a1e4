-- Makes the queue and its group if they are lost, and returns offers that were taken but not acknowledged.
local queue = KEYS[1]
local group, consumer, idle_ms, count = unpack(ARGV)

if redis.pcall('XGROUP', 'CREATE', queue, group, '0', 'MKSTREAM').ok then
  redis.call('PEXPIRE', queue, LOG_AGE_MS)
end

-- With JUSTID, Redis 6.2 names deleted entries, which it would otherwise give as nil and keep pending.
-- Redis 7 drops them by itself, and lists them in a third element.
local offers, cursor = {}, '0-0'
repeat
  local reply = redis.call('XAUTOCLAIM', queue, group, consumer, idle_ms, cursor, 'COUNT', count - #offers, 'JUSTID')
  for _, id in ipairs(reply[2]) do
    local entry = redis.call('XRANGE', queue, id, id)[1]
    if entry then offers[#offers + 1] = entry else redis.call('XACK', queue, group, id) end
  end
  cursor = reply[1]
until cursor == '0-0' or #offers >= tonumber(count)
return offers
