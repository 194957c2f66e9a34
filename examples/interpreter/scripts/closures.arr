# Closures, views and updates in place.

fn accumulator(n) {
    let total = zeros(n)
    fn add(x) {
        total += x
        total
    }
    add
}
let add = accumulator(3)
let first = add([1.0, 2.0, 3.0])
# `first` shares the total, so this update makes a new array.
print(first, add(10))

# The midpoint rule for the integral of 4 / (1 + x * x) from 0 to 1.
let n = 100000
let x = (f64(iota(n)) + 0.5) / n
print("pi", sum(4 / (x * x + 1)) / n)

# Heat spreads along a rod. The views are gone before the assignment, which is then in place.
let rod = zeros(7)
rod[3] = 64
for step in 0..3 {
    rod[1..6] = (rod[..5] + rod[1..6] * 2 + rod[2..]) / 4
}
print(rod)
