-- GCRA over any number of keys, charging all of them or none.
-- Each key stores the time in ms at which all of its used tokens have expired.
-- ARGV[1]: the emission interval of one token, in ms. ARGV[2]: that of a full burst.
-- Returns the wait in ms, which is 0 for a grant.
local interval, burst = tonumber(ARGV[1]), tonumber(ARGV[2])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local empty_at = redis.call('MGET', unpack(KEYS))
local wait = 0
for i = 1, #KEYS do
  empty_at[i] = math.max(tonumber(empty_at[i]) or 0, now) + interval
  wait = math.max(wait, empty_at[i] - now - burst)
end
if wait == 0 then
  for i = 1, #KEYS do
    redis.call('SET', KEYS[i], empty_at[i], 'PXAT', empty_at[i])
  end
end
return wait
