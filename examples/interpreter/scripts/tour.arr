# Runs every kernel on edge values. The output is the same on every back end.

fn operators(a, b) {
    print("  +", a + b); print("  -", a - b); print("  *", a * b)
    print("  /", a / b); print("  %", a % b)
    print("  min", min(a, b)); print("  max", max(a, b))
    print("  ==", a == b); print("  !=", a != b)
    print("  <", a < b); print("  <=", a <= b); print("  >", a > b); print("  >=", a >= b)
}

fn reductions(a) { print("  sum, min, max", sum(a), min(a), max(a)) }

# Every pair of values, then a scalar on each side.
fn edges(a) {
    for i in 0..len(a) {
        print(a, "with", a[i])
        operators(a, fill(len(a), a[i]))
        reductions(a[i..])
        reductions(a[..i + 1])
    }
    print("scalars")
    operators(a, a[3])
    operators(a[3], a)
    print("negated", -a)
    print("converted", i32(a), f32(a), f64(a))
}

edges([0, 1, -1, 7, -7, 2, 46341, 16777217, 2147483647, -2147483648])
edges(f32([0.0, -0.0, 1, 0.1, -7.5, 1e-45, 1e-39, 3.4028235e38, 2147483648.0, inf, -inf, nan]))
edges([0.0, -0.0, 1, 0.1, -7.5, 5e-324, 1e-40, 1.7976931348623157e308, -2147483649.0, inf, -inf, nan])

fn shapes(type) {
    # Lengths on both sides of a block of threads and of a pass of a reduction.
    let lengths = [1, 2, 63, 64, 65, 255, 256, 257, 4096, 4097, 262145]
    for i in 0..len(lengths) {
        let a = type(iota(lengths[i]) * 1103515245 + 12345) / 1000
        print(a)
        reductions(a)
        reductions(a * a % 977 - a / 3)
    }

    let a = type(iota(8))
    let alias = a
    a += 1
    a *= a
    a[1..4] = a[3..6]
    a[5..] -= type([1, 2, 3])
    a[0] = -9
    print("updates", a, alias, a[1..4] + alias[5..])

    let empty = type(iota(0))
    empty += 1
    print("empty", empty, empty * empty, sum(empty), f32(empty), a[8..], fill(0, a[0]))
}
shapes(i32)
shapes(f32)
shapes(f64)

print("zeros", zeros(3), zeros(0), sum(zeros(100000)))

let literal = [1, 2, 3]
print(literal + 1)
:free literal
print("uploaded again", literal + 1)
