//! Guards in cudarc's own calls, and a real second process on the device.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;
use std::time::Duration;

use gpugc::cudarc::cublas::{CudaBlas, Gemm, GemmConfig, sys::cublasOperation_t};
use gpugc::cudarc::cufft::{CudaFft, FftDirection, sys::cufftType, sys::float2};
use gpugc::cudarc::driver::{
    CudaContext, CudaSlice, DevicePtr, DriverError, PushKernelArg, result, sys,
};
use gpugc::{Backend, Error, Heap, Runtime};

use crate::process::{again, role};
use crate::support::{self, GIB, MIB, Rig, assert_words, mib, pattern, tie};

cases! { [cuda]
    guards_go_to_the_launch_builder_cublas_and_cufft,
    a_guard_in_a_safe_call_on_another_stream_is_ordered_on_both_sides,
    the_callers_context_and_streams_are_adopted,
    a_capture_that_the_caller_began_survives_pressure,
    a_second_process_gets_what_is_left_and_what_is_given_back,
    a_launch_takes_cudarcs_slices_and_views_beside_guards,
    a_slice_in_a_launch_is_ordered_with_its_own_stream,
    cudarcs_errors_convert_and_leave_the_runtime_usable,
}

fn guards_go_to_the_launch_builder_cublas_and_cufft(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let (rt, stream) = (&rig.rt, rig.stream());
    let cuda = stream.cuda().unwrap();

    let (words, added) = (rt.array(pattern(99, 1)).unwrap(), rt.array(pattern(99, 2)).unwrap());
    {
        let (mut to, from) = stream.guards((words.writing(), added.reading())).unwrap();
        let (mut to, from, kernel) = (to.cuda().unwrap(), from.cuda().unwrap(), rig.kernel("mix"));
        // SAFETY: the arguments are the kernel's, and it touches 99 words of each.
        unsafe {
            cuda.launch_builder(&kernel)
                .arg(&mut to)
                .arg(&from)
                .arg(&99u64)
                .arg(&0u32)
                .launch(rig.grid(99))
        }
        .unwrap();
    }
    let mut expected = pattern(99, 1);
    support::mix(&mut expected, &pattern(99, 2));
    assert_eq!(words.to_vec(&stream).unwrap(), expected);

    let (matrix, square) =
        (rt.array(vec![1f32, 2., 3., 4.]).unwrap(), rt.zeros::<f32>(4, &stream).unwrap());
    {
        let (from, mut to) = stream.guards((matrix.reading(), square.writing())).unwrap();
        let (from, config) = (from.cuda().unwrap(), two_by_two(0.));
        // SAFETY: all three are 2 by 2.
        unsafe {
            CudaBlas::new(cuda.clone()).unwrap().gemm(config, &from, &from, &mut to.cuda().unwrap())
        }
        .unwrap();
    }
    assert_eq!(square.to_vec(&stream).unwrap(), [7., 10., 15., 22.]);

    let (signal, spectrum) =
        (rt.array(vec![[1f32, 0.]; 4]).unwrap(), rt.alloc::<[f32; 2]>(4, &stream).unwrap());
    {
        let (mut from, mut to) = stream.guards((signal.writing(), spectrum.overwriting())).unwrap();
        // SAFETY: a `float2` is two floats.
        let (mut from, mut to) =
            unsafe { (from.cuda_as::<float2>().unwrap(), to.cuda_as::<float2>().unwrap()) };
        let plan = CudaFft::plan_1d(4, cufftType::CUFFT_C2C, 1, cuda.clone()).unwrap();
        plan.exec_c2c(&mut from, &mut to, FftDirection::Forward).unwrap();
        stream.synchronize().unwrap();
    }
    assert_eq!(spectrum.to_vec(&stream).unwrap(), [[4., 0.], [0., 0.], [0., 0.], [0., 0.]]);
}

fn a_guard_in_a_safe_call_on_another_stream_is_ordered_on_both_sides(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let (stream, context) = (rig.stream(), rig.rt.cuda().unwrap());
    let (foreign, kernel) = (context.new_stream().unwrap(), rig.kernel("fill"));
    let mut copy: CudaSlice<u32> = foreign.alloc_zeros(mib(2)).unwrap();
    for (own_micros, foreign_micros) in [(20_000, 0u32), (0, 20_000)] {
        let array = rig.clone().slow(own_micros).filled(mib(2), own_micros, &stream).unwrap();
        let mut dawdle = foreign.launch_builder(&kernel);
        // SAFETY: the arguments are the kernel's, and it writes no word.
        unsafe { dawdle.arg(&0u64).arg(&0u64).arg(&0u32).arg(&foreign_micros).launch(rig.grid(1)) }
            .unwrap();
        foreign.memcpy_dtod(&array.read(&stream).unwrap().cuda().unwrap(), &mut copy).unwrap();
        drop(array);
        let _next_owner = rig.filled(mib(2), 9, &stream).unwrap();
        assert_words(&foreign.clone_dtoh(&copy).unwrap(), &pattern(mib(2), own_micros));
    }
}

fn the_callers_context_and_streams_are_adopted(_: Backend) {
    let context = CudaContext::new(0).unwrap();
    let rt = Runtime::builder().environment(false).context(context.clone()).build().unwrap();
    let theirs = context.new_stream().unwrap();
    let stream = rt.adopt_stream(&theirs).unwrap();
    assert!(rt.cuda().unwrap() == &context && stream.cuda().unwrap() == &theirs);
    let array = rt.alloc::<u32>(3, &stream).unwrap();
    theirs.memcpy_htod(&[1, 2, 3], &mut array.write(&stream).unwrap().cuda().unwrap()).unwrap();
    assert_eq!(rt.stats().host_waits, 0);
    assert_eq!(array.to_vec(&rt.stream().unwrap()).unwrap(), [1, 2, 3]);
    let guard = array.read(&stream).unwrap();
    assert_eq!(guard.cuda().unwrap().device_ptr(&theirs).0, guard.address());
}

fn a_capture_that_the_caller_began_survives_pressure(backend: Backend) {
    let rig = Rig::with_budget(backend, 4 * MIB);
    let theirs = rig.rt.cuda().unwrap().new_stream().unwrap();
    let (adopted, own) = (rig.rt.adopt_stream(&theirs).unwrap(), rig.stream());
    let array = rig.clone().slow(5000).filled(mib(4), 1, &adopted).unwrap();
    theirs.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    assert!(matches!(array.read(&adopted), Err(Error::Capture(_))));
    drop(rig.filled(mib(4), 2, &own).unwrap());
    rig.check(&array, 1, &own);
    rig.rt.perform_gc().unwrap();
    let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    theirs.end_capture(flags).unwrap();
}

/// Takes all but 2 GiB, then answers for each size that it is sent whether it could have that too.
fn be_the_second_process() {
    let context = CudaContext::new(0).unwrap();
    // SAFETY: the memory is never touched, and is freed only once.
    let can_have =
        |bytes| unsafe { result::malloc_sync(bytes).and_then(|at| result::free_sync(at)) }.is_ok();
    // SAFETY: the memory is never touched.
    unsafe { result::malloc_sync(context.mem_get_info().unwrap().0 - 2 * GIB) }.unwrap();
    for line in std::io::stdin().lines() {
        println!("answer: {}", can_have(line.unwrap().parse().unwrap()));
    }
}

fn a_second_process_gets_what_is_left_and_what_is_given_back(backend: Backend) {
    if role().is_some() {
        return be_the_second_process();
    }
    let idle = Duration::from_millis(300);
    let rig = Rig::new(backend, |builder| builder.headroom(512 * MIB).idle_trim(idle));
    let mut second = again("second").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut questions, answers) = (second.stdin.take().unwrap(), second.stdout.take().unwrap());
    let mut answers = BufReader::new(answers).lines().map(Result::unwrap);
    let mut can_have = |bytes: usize| {
        writeln!(questions, "{bytes}").unwrap();
        answers.find(|line| line.contains("answer: ")).unwrap().ends_with("true")
    };
    assert!(can_have(1800 * MIB));
    let (stream, heap) = (rig.stream(), Heap::new());
    let _attached = rig.rt.attach(&heap);

    (0..100).for_each(|seed| drop(tie(&heap, rig.filled(mib(256), seed, &stream).unwrap())));
    assert_eq!(rig.rt.stats().evicted_bytes, 0);
    let arrays: Vec<_> = (0..10).map(|seed| rig.filled(mib(256), seed, &stream).unwrap()).collect();
    assert!(rig.rt.stats().evicted_bytes > 0 && can_have(480 * MIB) && !can_have(GIB));
    let Err(Error::OutOfMemory(report)) = rig.rt.alloc::<u8>(2 * GIB, &stream) else { panic!() };
    assert!(report.device_full, "{report}");

    let use_all = || arrays.iter().for_each(|array| drop(array.read(&stream).unwrap()));
    use_all();
    rig.rt.set_budget(512 * MIB).unwrap();
    assert!(can_have(1400 * MIB) && !can_have(1800 * MIB));
    rig.rt.release_all().unwrap();
    assert!(can_have(1800 * MIB));
    use_all();
    (0..)
        .zip(&arrays)
        .for_each(|(seed, array)| rig.check(&array.slice(..mib(20)).unwrap(), seed, &stream));
    assert!(!can_have(1800 * MIB));
    drop(arrays);
    while rig.rt.stats().reserved_bytes > 0 {
        std::thread::sleep(idle);
    }
    assert!(can_have(1800 * MIB));
    drop(questions);
    assert!(second.wait().unwrap().success());
}

fn a_launch_takes_cudarcs_slices_and_views_beside_guards(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let (stream, kernel) = (rig.stream(), rig.kernel("mix"));
    let cuda = stream.cuda().unwrap().clone();
    let [mut own, mut theirs] = [1, 2].map(|seed| pattern(100, seed));
    let (array, mut slice) =
        (rig.rt.array(own.clone()).unwrap(), cuda.clone_htod(&theirs).unwrap());
    macro_rules! mix {
        ($to:expr, $from:expr, $len:expr) => {{
            let (len, grid): (u64, _) = ($len, rig.grid($len));
            // SAFETY: the arguments are the kernel's, and each side has at least `len` words.
            unsafe { stream.launch(&kernel).arg($to).arg($from).arg(&len).arg(&0u32).run(grid) }
                .unwrap();
        }};
    }
    mix!(&mut array.write(&stream).unwrap(), &slice, 100);
    support::mix(&mut own, &theirs);
    mix!(&mut slice, &array.read(&stream).unwrap(), 100);
    support::mix(&mut theirs, &own);
    mix!(&mut array.write(&stream).unwrap(), &slice.slice(30..), 70);
    support::mix(&mut own, &theirs[30..]);
    {
        let (mut low, high) = slice.split_at_mut(50);
        mix!(&mut low, &high, 50);
        let (low, high) = theirs.split_at_mut(50);
        support::mix(low, high);
    }
    assert_words(&array.to_vec(&stream).unwrap(), &own);
    assert_words(&cuda.clone_dtoh(&slice).unwrap(), &theirs);
}

fn a_slice_in_a_launch_is_ordered_with_its_own_stream(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let (stream, foreign) = (rig.stream(), rig.rt.cuda().unwrap().new_stream().unwrap());
    let (fill, mix, len, grid) = (rig.kernel("fill"), rig.kernel("mix"), 1000u64, rig.grid(1000));
    let mut slice: CudaSlice<u32> = foreign.alloc_zeros(1000).unwrap();
    let fill_there = |slice: &mut CudaSlice<u32>, seed: u32, micros: u32| {
        let mut launch = foreign.launch_builder(&fill);
        // SAFETY: the arguments are the kernel's, and it writes the slice's words.
        unsafe { launch.arg(slice).arg(&len).arg(&seed).arg(&micros).launch(grid) }.unwrap();
    };
    // Whichever side is slow, the other's next kernel would overtake it.
    for (seed, own_micros, foreign_micros) in [(1, 0u32, 20_000), (2, 20_000, 0)] {
        let array = rig.rt.zeros::<u32>(1000, &stream).unwrap();
        fill_there(&mut slice, seed, foreign_micros);
        let mut to = array.write(&stream).unwrap();
        // SAFETY: the arguments are the kernel's, and both sides have `len` words.
        unsafe {
            stream.launch(&mix).arg(&mut to).arg(&slice).arg(&len).arg(&own_micros).run(grid)
        }
        .unwrap();
        drop(to);
        fill_there(&mut slice, 9, foreign_micros);
        // SAFETY: the arguments are the kernel's, and it writes the slice's words.
        unsafe {
            stream.launch(&fill).arg(&mut slice).arg(&len).arg(&seed).arg(&own_micros).run(grid)
        }
        .unwrap();
        assert_words(&foreign.clone_dtoh(&slice).unwrap(), &pattern(1000, seed));
        rig.check(&array, seed, &stream);
    }
}

fn cudarcs_errors_convert_and_leave_the_runtime_usable(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let stream = rig.stream();
    let too_much = || -> gpugc::Result<_> { Ok(stream.cuda()?.alloc_zeros::<u8>(1 << 46)?) };
    let error = too_much().unwrap_err();
    assert!(matches!(error, Error::Driver { .. }), "{error:?}");
    assert!(error.to_string().contains("cudarc"), "{error}");
    rig.check(&rig.filled(9, 1, &stream).unwrap(), 1, &stream);
}

#[test]
fn a_driver_error_converts_even_with_no_driver() {
    let error = Error::from(DriverError(sys::CUresult::CUDA_ERROR_INVALID_VALUE));
    assert!(matches!(error, Error::Driver { .. }), "{error:?}");
    assert!(error.to_string().contains("cudarc"), "{error}");
}

/// A product of 2 by 2 matrices, added to `beta` times the target.
pub(crate) fn two_by_two(beta: f32) -> GemmConfig<f32> {
    let (transa, transb) = (cublasOperation_t::CUBLAS_OP_N, cublasOperation_t::CUBLAS_OP_N);
    GemmConfig { transa, transb, m: 2, n: 2, k: 2, alpha: 1., lda: 2, ldb: 2, beta, ldc: 2 }
}
