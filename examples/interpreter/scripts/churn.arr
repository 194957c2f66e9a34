# Leaves 1,700 arrays of 1 MiB in dead cycles: 106 times a budget of 16 MiB.
# Run it with --budget 16MiB --no-evict.

# `total` holds the call's environment, which holds `total` and the array.
fn cell(value) {
    let data = fill(131072, f64(value))
    fn total() { sum(data) }
    total
}

# Each cell outlives the next one's allocation, so collecting too much would show.
let previous = cell(0)
let checksum = 0.0
for round in 1..1700 {
    let current = cell(round)
    checksum += previous()
    previous = current
}
print("checksum", checksum + previous())
