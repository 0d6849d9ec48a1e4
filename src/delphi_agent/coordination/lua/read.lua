-- Entries of a log until they fill a page, as {id, events} pairs. The caller cuts the page to size.
local stream = KEYS[1]
local command, from, to, limit = unpack(ARGV)
local found, size, step = {}, 0, 2
limit = tonumber(limit)

-- The steps grow, so that a page of large events does not load the whole log.
while #found < limit do
  local entries = redis.call(command, stream, from, to, 'COUNT', math.min(step, limit - #found))
  for _, entry in ipairs(entries) do
    if size > PAGE_BYTES and #found >= 2 then return found end
    if entry[2][1] ~= FORMAT then return redis.error_reply('ERR the event log has the format of another version') end
    found[#found + 1] = {entry[1], entry[2][2]}
    size = size + #entry[2][2]
  end
  if #entries < step then break end
  from, step = '(' .. entries[#entries][1], step * 4
end
return found
