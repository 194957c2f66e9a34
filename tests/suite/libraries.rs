//! cuFFT and cuBLAS with managed plans, handles and work areas.

use std::cell::Cell;
use std::f64::consts::TAU;
use std::rc::Rc;
use std::sync::Arc;

use gpugc::cudarc::cublas::{CudaBlas, Gemm, sys};
use gpugc::fft::{Planner, Scalar, Spec, Transform};
use gpugc::{Backend, Error, ResourceKind};

use crate::cudarc::two_by_two;
use crate::support::{MIB, Rig};

cases! { [cuda]
    every_transform_agrees_with_the_definition,
    a_bad_shape_length_or_view_is_refused,
    a_plan_is_made_while_the_nursery_holds_the_whole_device,
    a_work_area_is_a_safe_point_and_a_plan_keeps_no_runtime_alive,
    a_cublas_handle_takes_its_work_area_from_an_array,
}
cases! { [host, sim] only_cuda_has_a_planner }

fn only_cuda_has_a_planner(backend: Backend) {
    assert!(matches!(
        Planner::new(&Rig::with_budget(backend, 8 * MIB).rt, 4),
        Err(Error::Unsupported(_))
    ));
}

/// The first `terms` terms of the forward transform of real rows of `n`, interleaved.
fn by_definition(rows: &[f64], n: usize, terms: usize) -> Vec<f64> {
    let term = |row: &[f64], k: usize, part: fn(f64) -> f64| {
        row.iter()
            .enumerate()
            .map(|(i, x)| x * part(-TAU * (i * k % n) as f64 / n as f64))
            .sum::<f64>()
    };
    rows.chunks(n)
        .flat_map(|row| {
            (0..terms).flat_map(move |k| [term(row, k, f64::cos), term(row, k, f64::sin)])
        })
        .collect()
}

fn check_transforms<F: Scalar + Send + Into<f64>>(rig: &Rig, narrow: fn(f64) -> F, tolerance: f64) {
    let (planner, streams) = (Planner::new(&rig.rt, 3).unwrap(), [rig.stream(), rig.stream()]);
    for n in [8, 1009] {
        let real: Vec<f64> = (0..2 * n).map(|i| (i * i % 11) as f64 - 5.0).collect();
        let complex: Vec<f64> = real.iter().flat_map(|&x| [x, 0.0]).collect();
        let scaled = |signal: &[f64]| signal.iter().map(|x| x * n as f64).collect::<Vec<_>>();
        let (full, half) = (by_definition(&real, n, n), by_definition(&real, n, n / 2 + 1));
        for (transform, input, expected) in [
            (Transform::Forward, &complex, full.clone()),
            (Transform::Inverse, &full, scaled(&complex)),
            (Transform::RealForward, &real, half.clone()),
            (Transform::RealInverse, &half, scaled(&real)),
        ] {
            let plan = planner.cached::<F>(&Spec::new(transform, &[n]).batch(2)).unwrap();
            let upload =
                |values: &[f64]| rig.rt.array(values.iter().map(|&x| narrow(x)).collect()).unwrap();
            let output = rig.rt.alloc(plan.output_len(), &streams[0]).unwrap();
            plan.run(&upload(input), &output, &streams[0]).unwrap();

            let row = input.len().max(expected.len()) / 2;
            let padded = input
                .chunks(input.len() / 2)
                .flat_map(|r| r.iter().copied().chain([0.0; 2]).take(row));
            let data = upload(&padded.collect::<Vec<_>>());
            plan.run_in_place(&data, &streams[1]).unwrap();
            let in_place = data.to_vec(&streams[0]).unwrap();
            let in_place =
                in_place.chunks(row).flat_map(|r| &r[..expected.len() / 2]).copied().collect();

            for actual in [output.to_vec(&streams[1]).unwrap(), in_place] {
                let close = |(a, e): (&F, &f64)| ((*a).into() - e).abs() < tolerance * n as f64;
                assert!(
                    actual.len() == expected.len() && actual.iter().zip(&expected).all(close),
                    "{transform:?} of {n}"
                );
            }
        }
    }
}

fn every_transform_agrees_with_the_definition(backend: Backend) {
    let rig = Rig::with_budget(backend, 16 * MIB);
    check_transforms(&rig, |x| x as f32, 1e-4);
    check_transforms(&rig, |x| x, 1e-11);
    // In three dimensions, a constant has all its weight in the first term.
    let (stream, ones) = (rig.stream(), rig.rt.array(vec![1f32; 24]).unwrap());
    let plan = Planner::new(&rig.rt, 1)
        .unwrap()
        .plan(&Spec::new(Transform::RealForward, &[2, 3, 4]))
        .unwrap();
    let terms = rig.rt.alloc(2 * 3 * 3 * 2, &stream).unwrap();
    plan.run(&ones, &terms, &stream).unwrap();
    let terms_seen = terms.to_vec(&stream).unwrap();
    assert!(terms_seen[0] == 24.0 && terms_seen[1..].iter().all(|term| term.abs() < 1e-5));
    drop((plan, terms, ones, stream));
    rig.finish();
}

fn a_bad_shape_length_or_view_is_refused(backend: Backend) {
    let rig = Rig::with_budget(backend, 16 * MIB);
    let (planner, stream) = (Planner::new(&rig.rt, 2).unwrap(), rig.stream());
    for shape in [&[][..], &[0], &[2; 4], &[usize::MAX, 3]] {
        assert!(matches!(
            planner.plan::<f32>(&Spec::new(Transform::Forward, shape)),
            Err(Error::BadSetting { .. })
        ));
    }
    let plan = planner.plan::<f32>(&Spec::new(Transform::Forward, &[4])).unwrap();
    let data = rig.rt.zeros(10, &stream).unwrap();
    let [even, odd] = [0..8, 1..9].map(|range| data.slice(range).unwrap());
    assert!(matches!(plan.run_in_place(&data, &stream), Err(Error::LengthMismatch { .. })));
    assert!(matches!(plan.run_in_place(&odd, &stream), Err(Error::BadElement { .. })));
    assert!(matches!(plan.run(&even, &even, &stream), Err(Error::Conflict)));
    plan.run_in_place(&even, &stream).and(plan.destroy()).unwrap();
    assert!(matches!(plan.run_in_place(&even, &stream), Err(Error::Destroyed)));
}

fn a_plan_is_made_while_the_nursery_holds_the_whole_device(backend: Backend) {
    let rig = Rig::new(backend, |builder| builder.headroom(0).evict(false).page_size(2 * MIB));
    let (planner, stream) = (Planner::new(&rig.rt, 2).unwrap(), rig.stream());
    let mut arrays = Vec::new();
    for size in [1024 * MIB, 32 * MIB, 2 * MIB] {
        arrays.extend(std::iter::from_fn(|| rig.rt.alloc::<u8>(size, &stream).ok()));
    }
    drop(arrays);
    let (before, (free, total)) = (rig.rt.stats(), rig.rt.cuda().unwrap().mem_get_info().unwrap());
    println!("the nursery holds {} of {total} bytes, and {free} are free", before.nursery_bytes);
    assert!(free < 16 * MIB && before.nursery_bytes > total / 10 * 9);
    // A large prime, whose plan has tables of its own on the device.
    let plan = planner.plan::<f64>(&Spec::new(Transform::Forward, &[1_000_003])).unwrap();
    assert!(rig.rt.stats().reserved_bytes < before.reserved_bytes / 2);
    let ones = rig.rt.array(vec![1.0; plan.input_len()]).unwrap();
    plan.run_in_place(&ones, &stream).unwrap();
    assert!((ones.slice(..1).unwrap().to_vec(&stream).unwrap()[0] - 1_000_003.0).abs() < 1e-3);
}

fn a_work_area_is_a_safe_point_and_a_plan_keeps_no_runtime_alive(backend: Backend) {
    // Under stress, every safe point collects.
    let rig = Rig::new(backend, |builder| builder.budget(64 * MIB).stress(true));
    let (stream, spec) = (rig.stream(), Spec::new(Transform::Forward, &[1009]));
    let plan = Planner::new(&rig.rt, 1).unwrap().plan::<f32>(&spec).unwrap();
    let [input, output] = [(); 2].map(|()| rig.rt.zeros(plan.input_len(), &stream).unwrap());
    let collected = Rc::new(Cell::new(false));
    let attached = rig.rt.attach_hook({
        let collected = collected.clone();
        move |_| collected.set(true)
    });
    plan.run(&input, &output, &stream).unwrap();
    assert!(collected.take());
    plan.run_in_place(&input, &stream).unwrap();
    assert!(collected.take());

    // This resource waits to be destroyed until the runtime ends, which its plan must not prevent.
    let alive = Arc::new(());
    let owners: ResourceKind<_> = rig.rt.resource_kind("owner", 1).unwrap();
    let owner = owners.create(0, || Ok::<_, Error>((plan, alive.clone()))).unwrap();
    let guard = owner.guard(&stream).unwrap();
    drop(rig.clone().slow(20_000).filled(64, 0, &stream).unwrap());
    drop(guard);
    drop((owner, owners, attached, input, output, stream, rig));
    assert_eq!(Arc::strong_count(&alive), 1);
}

fn a_cublas_handle_takes_its_work_area_from_an_array(backend: Backend) {
    let rig = Rig::with_budget(backend, 16 * MIB);
    let (stream, other) = (rig.stream(), rig.stream());
    let handles: ResourceKind<CudaBlas> = rig.rt.resource_kind("cuBLAS", 1).unwrap();
    let make = || Ok::<_, Box<dyn std::error::Error>>(CudaBlas::new(stream.cuda()?.clone())?);
    let (matrix, square) =
        (rig.rt.array(vec![1f32, 2., 3., 4.]).unwrap(), rig.rt.zeros(4, &stream).unwrap());
    for stream in [&stream, &other, &stream] {
        let (handle, work) =
            (handles.create(0, make).unwrap(), rig.rt.alloc::<u8>(4 * MIB, stream).unwrap());
        let mut blas = handle.guard(stream).unwrap();
        let (from, mut to, work) =
            stream.guards((matrix.reading(), square.writing(), work.overwriting())).unwrap();
        let (from, config) = (from.cuda().unwrap(), two_by_two(1.));
        // SAFETY: the handle and the work area are guarded on this stream, and all three matrices
        // are 2 by 2.
        unsafe {
            // Setting the stream resets the workspace, so it comes first.
            blas.set_stream(stream.cuda().unwrap().clone()).unwrap();
            sys::cublasSetWorkspace_v2(*blas.handle(), work.address() as _, work.len())
                .result()
                .unwrap();
            blas.gemm(config, &from, &from, &mut to.cuda().unwrap()).unwrap();
        }
    }
    assert_eq!(square.to_vec(&stream).unwrap(), [21., 30., 45., 66.]);
}
