-- Ends the script with an error unless this server can be taken for the current primary. The rest of the script finds
-- the number of replicas, missing ones included, in `replicas`, and the text of `INFO replication` in `replication`.
--
-- KEYS[1] is a hash. Its field `replicated` holds the replication id under which the primary was last seen with a
-- replica, and the most replicas that it has had under that id. An operator deletes that field to say that replicas
-- are gone for good. The field `~replicated` stays behind then, which tells the deletion from a hash that never had it.
local function info(section)
  local text = redis.pcall('INFO', section)
  return type(text) == 'string' and text or ''
end
local replication = info('replication')
if replication:find('\nrole:slave') or replication:find('\nrole:replica') then
  return {err = 'READONLY this is a replica'}
end

-- A write that changes nothing. It tells a replica where INFO is denied, and applies min-replicas-to-write.
-- A server that is out of memory refuses only a script's first write, and never a deletion, so people can still be
-- blocked on it.
local probe = redis.pcall('HDEL', KEYS[1], 'probe')
for _, code in ipairs({'READONLY', 'MASTERDOWN', 'NOREPLICAS'}) do
  if type(probe) == 'table' and probe.err:find(code) then return {err = code .. ' writes are refused'} end
end

-- A replica reports every second, and stays listed as online for a minute after it falls silent.
local replicas, in_touch = 0, 0
for line in replication:gmatch('\nslave%d+:([^\r]*)') do
  replicas = replicas + 1
  if line:find('state=online') and (tonumber(line:match('lag=(%d+)')) or 0) <= 2 then in_touch = in_touch + 1 end
end

local replicated = redis.call('HGET', KEYS[1], 'replicated')
local was_replicated = redis.call('HEXISTS', KEYS[1], '~replicated') == 1
if was_replicated and not replicated then
  return {err = 'RETIRED an operator has retired the missing replicas'}
elseif replicated and not was_replicated then
  redis.pcall('HSET', KEYS[1], '~replicated', 1)
end

local known_id, most = (replicated or ''):match('^(%w+) (%d+)$')
if in_touch > 0 then
  local id = replication:match('master_replid:(%x+)') or 'unknown'
  most = known_id == id and tonumber(most) or 0
  if in_touch > most then redis.pcall('HSET', KEYS[1], 'replicated', id .. ' ' .. in_touch, '~replicated', 1) end
  -- A replica that has gone may be the one that takes over, so a write that it lacks is not safe.
  replicas = math.max(replicas, most)
elseif replicated and replication:find('\nrole:') then
  -- A promoted replica keeps its primary's id as its second one. So does a primary that restarts from a
  -- snapshot, but that has received nothing.
  local promoted = known_id and replication:match('master_replid2:(%x+)') == known_id
    and info('stats'):match('total_net_repl_input_bytes:(%d+)') ~= '0'
  if not promoted then return {err = 'CUTOFF no replica follows'} end
  redis.pcall('HDEL', KEYS[1], 'replicated', '~replicated')
end
