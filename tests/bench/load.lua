-- wrk script. Arguments: a file of tokens, a file with the body, and "once" to use each token only once.
-- The other headers are those of wrk's -H.
local requests, position, once = {}, 0, false

function init(args)
  local body = io.open(args[2]):read("*a")
  for token in io.lines(args[1]) do
    wrk.headers["Authorization"] = "Bearer " .. token
    requests[#requests + 1] = wrk.format("POST", nil, nil, body)
  end
  once = args[3] == "once"
end

function request()
  if once and position == #requests then
    wrk.thread:stop()
    return requests[position]
  end
  position = position % #requests + 1
  return requests[position]
end

function done(summary)
  local errors = summary.errors
  local failed = errors.status + errors.connect + errors.read + errors.write + errors.timeout
  print(string.format("RESULT %d %d", summary.requests, failed))
end
