-- Pushes 1,700 MiB of arrays through tables that refer to themselves.
local elements = 1 << 18 -- 1 MiB
local total = 0
for round = 1, 850 do
  local node = { value = array.full(elements, round) }
  node.self = node
  node.doubled = node.value + node.value
  total = total + node.doubled[elements]
end
return total
