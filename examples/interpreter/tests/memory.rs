//! What programs do to memory.

use super::{BUDGET, builder, piped, prints, run, script, with_interpreter};

const MIB: usize = 1 << 20;

#[test]
fn only_a_shared_array_is_copied() {
    let rt = builder().build().unwrap();
    let ((), out) = with_interpreter(&rt, |vm| {
        let mut allocations = |source| {
            let before = rt.stats().allocations;
            run(vm, source);
            rt.stats().allocations - before
        };
        assert_eq!(allocations("let a = iota(3); let b = iota(3)"), 2);
        assert_eq!(allocations("a += 1; a *= b; a[0] = 5; a[1..] -= b[..2]"), 0);
        assert_eq!(allocations("let alias = a; a += 1; a += 1"), 1);
        assert_eq!(allocations("let view = a[..1]; a[0] = 0; a[1] = 0"), 1);
        assert_eq!(allocations("let c = b * 2 + b - 1"), 1);
        run(vm, "print(a, alias, view, c)");
    });
    assert_eq!(out, "i32[0, 0, 7] i32[5, 2, 5] i32[7] i32[-1, 2, 5]\n");
}

#[test]
fn commands_release_memory() {
    let rt = builder().build().unwrap();
    let ((), out) = with_interpreter(&rt, |vm| {
        run(vm, "fn leak() { let a = zeros(131072); fn cycle() {} }; leak()");
        assert_eq!(rt.stats().live_bytes, MIB);
        run(vm, ":gc");
        assert_eq!(rt.stats().reserved_bytes, 0);
        run(vm, "let a = zeros(131072); :free a; :mem; :purge");
        assert_eq!(rt.stats().reserved_bytes, 0);
        run(vm, "let kept = zeros(131072)");
    });
    assert!(out.starts_with("environments freed 1, arrays freed 1.00 MiB"), "{out}");
    assert!(out.contains("live 0 B, nursery 1.00 MiB") && out.ends_with("returned 1.00 MiB\n"));
    assert_eq!(rt.stats().live_bytes, 0);
    prints("let a = [1, 2]; a + 1; :free a; a + 1", "i32[2, 3] | i32[2, 3]");
}

#[test]
fn why_names_the_path_and_the_variables() {
    prints(
        "fn keep(a) { fn() { a } }; let x = iota(4); let view = x[1..]; let f = keep(x); :why x",
        "held by a root: Env.variables.0.bytes -> array | variables: view, x, f.a",
    );
    let (errors, _) = piped(builder(), b"let n = 1\n:why n\n:why m\n");
    assert!(errors.contains("expected an array") && errors.contains("`m` is not defined"));
}

#[test]
fn idle_arrays_are_evicted() {
    let rt = builder().evict(true).build().unwrap();
    let source = "fn f(n) { if n { let a = fill(1000000, n); f(n - 1) + sum(a) } else { 0 } }";
    assert_eq!(script(&rt, &format!("{source}; print(f(8))")), "36000000\n");
    assert!(rt.stats().evicted_bytes > 0);
}

#[test]
fn with_no_room_on_the_host_idle_arrays_are_recomputed() {
    let rt = builder().evict(true).spill_limit(0).build().unwrap();
    let body = "let a = iota(250000) * n; a[1..] += 1; f(n - 1) + a[2]";
    let source = format!("fn f(n) {{ if n {{ {body} }} else {{ 0 }} }}; print(f(40))");
    assert_eq!(script(&rt, &source), format!("{}\n", (1..=40).map(|n| 2 * n + 1).sum::<i32>()));
    assert!(rt.stats().recomputed_bytes > BUDGET);
}

#[test]
fn churn_passes_a_hundred_budgets_through_cycles() {
    let arrays = 1700;
    assert!(arrays * MIB >= 100 * BUDGET);
    let checksum = 131_072 * arrays * (arrays - 1) / 2;
    for stress in [false, true] {
        let rt = builder().stress(stress).build().unwrap();
        let out = script(&rt, include_str!("../scripts/churn.arr"));
        assert_eq!(out, format!("checksum {checksum}.0\n"));
        let stats = rt.stats();
        assert!(stats.peak_reserved_bytes <= BUDGET && stats.evicted_bytes == 0);
        assert!(stats.young_collections + stats.full_collections >= 100);
    }
}

#[test]
fn stress_does_not_change_the_tour() {
    let [plain, stressed] = [false, true].map(|stress| {
        script(&builder().stress(stress).build().unwrap(), include_str!("../scripts/tour.arr"))
    });
    assert!(plain.ends_with("uploaded again i32[2, 3, 4]\n"));
    assert_eq!(plain, stressed);
}
