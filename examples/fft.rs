//! 10,000 forward and inverse transforms that each make a cuFFT plan and never destroy it.
//!
//! Each plan is left in a dead cycle, as an interpreter would leave it. Reaching the planner's limit
//! collects them, so the number of plans and the device's memory both stay flat.

mod logging;

use std::error::Error;
use std::process::ExitCode;

use gpugc::fft::{Plan, Planner, Spec, Transform};
use gpugc::{Array, Backend, Bytes, Gc, GcCell, Heap, Runtime, Trace};

const ROUNDS: usize = 10_000;
const WARM_UP: usize = 1_000;
const PLAN_LIMIT: usize = 64;
/// Primes and a long power of two need work areas.
const SIZES: [usize; 5] = [256, 1000, 4099, 10_007, 1 << 16];

#[derive(Trace)]
struct Forgotten {
    itself: GcCell<Option<Gc<Forgotten>>>,
    plan: Plan<f32>,
    data: Array<f32>,
}

fn run(rt: &Runtime) -> Result<(), Box<dyn Error>> {
    let (stream, heap, planner) = (rt.stream()?, Heap::new(), Planner::new(rt, PLAN_LIMIT)?);
    let _attached = rt.attach(&heap);
    let in_use = || rt.cuda().map(|context| context.mem_get_info().map(|(free, all)| all - free));
    let progress = indicatif::ProgressBar::new(ROUNDS as u64);
    let (mut most_plans, mut worst_error, mut most_warming, mut most_after) = (0, 0f32, 0, 0);
    for (round, &size) in SIZES.iter().cycle().take(ROUNDS).enumerate() {
        let signal: Vec<f32> = (0..2 * size).map(|i| ((i + round) % 17) as f32 - 8.0).collect();
        let data = rt.array(signal.clone())?;
        for transform in [Transform::Forward, Transform::Inverse] {
            let plan = planner.plan(&Spec::new(transform, &[size]))?;
            plan.run_in_place(&data, &stream)?;
            let forgotten =
                heap.alloc(Forgotten { itself: GcCell::new(None), plan, data: data.clone() });
            *forgotten.itself.borrow_mut() = Some(forgotten.clone());
            most_plans = most_plans.max(planner.count());
        }
        for (restored, original) in data.to_vec(&stream)?.into_iter().zip(signal) {
            let error = (restored / size as f32 - original).abs();
            worst_error = if error.is_nan() { f32::INFINITY } else { worst_error.max(error) };
        }
        let most = if round < WARM_UP { &mut most_warming } else { &mut most_after };
        *most = in_use()??.max(*most);
        progress.inc(1);
    }
    progress.finish_and_clear();
    println!(
        "{} plans on {}, at most {most_plans} at once of {PLAN_LIMIT}",
        2 * ROUNDS,
        rt.device_name()
    );
    println!("Largest error after the round trip: {worst_error:.1e}");
    let (warming, after) = (Bytes(most_warming), Bytes(most_after));
    println!("Most device memory in use: {warming} in the first {WARM_UP} rounds, {after} after");
    if worst_error > 1e-3 {
        return Err("a round trip did not restore its signal".into());
    }
    Ok(())
}

fn main() -> ExitCode {
    logging::init();
    let outcome = Runtime::builder().build().map_err(Into::into).and_then(|rt| {
        if rt.backend() == Backend::Cuda {
            return run(&rt);
        }
        println!(
            "This example needs a GPU: {}",
            rt.fallback_reason().unwrap_or("another back end is set")
        );
        Ok(())
    });
    outcome.map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
