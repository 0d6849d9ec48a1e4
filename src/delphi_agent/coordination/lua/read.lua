-- uses: head
-- Reads entries of a log until they fill a page. The caller cuts the page to its exact size.
-- Returns 1 if there is a break at the end of the log (see logs.lua) or else 0, and the entries.
-- Each entry is {id, events, 1 if there is a break before it or else 0}.
local stream, head_key = unpack(KEYS)
local _, _, _, _, written_in = read_head(redis.call('GET', head_key))
local ends_in_break = written_in == epoch and 0 or 1
local command, from, to, limit = unpack(ARGV)
local found, size, step = {}, 0, 2
limit = tonumber(limit)

-- Ask for few entries at first and more each time, so that a page of large events does not load the whole log.
while #found < limit do
  local entries = redis.call(command, stream, from, to, 'COUNT', math.min(step, limit - #found))
  for _, entry in ipairs(entries) do
    if size > PAGE_BYTES and #found >= 2 then return {ends_in_break, found} end
    if entry[2][1] ~= FORMAT then return redis.error_reply('ERR the event log has the format of another version') end
    found[#found + 1] = {entry[1], entry[2][2], entry[2][3] and 1 or 0}
    size = size + #entry[2][2]
  end
  if #entries < step then break end
  from, step = '(' .. entries[#entries][1], step * 4
end
return {ends_in_break, found}
