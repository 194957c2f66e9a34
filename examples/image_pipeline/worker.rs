//! The threads that take frames from source to output.
//!
//! A worker has one frame at a time: it decodes it, submits it to the shared pipeline, waits, and
//! encodes the result. So there are as many frames in flight as there are workers.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::thread;

use gpugc::bytemuck::cast_slice;
use gpugc::{Backend, Runtime};

use crate::codec::{self, Decoder};
use crate::jobs::{Job, Source};
use crate::pipeline::{Pipeline, Slot};
use crate::stages::Shape;
use crate::{Result, generate};

/// Larger frames take turns, since one for each worker could fill the host's memory.
const LARGEST_BESIDE_OTHERS: usize = 512 << 20;

pub(crate) struct Worker<'a> {
    pipeline: &'a Pipeline,
    slot: Option<Slot>,
    /// For `--check`. Each worker has its own, so that the checks run in parallel.
    reference: Option<(Pipeline, Option<Slot>)>,
    /// From the reference, in levels.
    pub(crate) largest_difference: u16,
}

/// Shares the jobs among the workers and reports each outcome. Every worker gets at least one job,
/// if there are enough.
pub(crate) fn run(workers: &mut [Worker], jobs: &[Job], report: impl Fn(&Job, Result<()>) + Sync) {
    let (next, report) = (&AtomicUsize::new(workers.len()), &report);
    thread::scope(|scope| {
        for (mut index, worker) in workers.iter_mut().enumerate() {
            scope.spawn(move || {
                while let Some(job) = jobs.get(index) {
                    report(job, worker.process(job));
                    index = next.fetch_add(1, Relaxed);
                }
            });
        }
    });
}

impl<'a> Worker<'a> {
    pub(crate) fn new(pipeline: &'a Pipeline, check: bool) -> Result<Self> {
        let mut reference = None;
        if check {
            let host = Runtime::builder().environment(false).backend(Backend::Host).build()?;
            reference = Some((Pipeline::new(&host)?, None));
        }
        Ok(Self { pipeline, slot: None, reference, largest_difference: 0 })
    }

    fn process(&mut self, job: &Job) -> Result<()> {
        let decoder = match &job.source {
            Source::File(path) => Some(Decoder::open(path)?),
            Source::Generated(_) => None,
        };
        if decoder.as_ref().is_none_or(|decoder| decoder.shape.bytes() <= LARGEST_BESIDE_OTHERS) {
            return self.filter(job, decoder);
        }
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
        let filtered = self.filter(job, decoder);
        self.slot = None;
        self.reference.iter_mut().for_each(|(_, slot)| *slot = None);
        filtered
    }

    fn filter(&mut self, job: &Job, decoder: Option<Decoder>) -> Result<()> {
        let shape = decoder.as_ref().map_or(Shape::UHD, |decoder| decoder.shape);
        let slot = self.pipeline.slot(shape, &mut self.slot)?;
        if let Source::Generated(number) = job.source {
            generate::draw(number, slot.buffer.host_mut()?);
        } else if let Some(decoder) = decoder {
            decoder.read_into(slot.buffer.host_mut()?)?;
        }
        let mut expected = None;
        if let Some((host, kept)) = &mut self.reference {
            let copy = host.slot(shape, kept)?;
            copy.buffer.host_mut()?.copy_from_slice(slot.buffer.host()?);
            host.submit(shape, copy)?;
            expected = Some(copy.buffer.host()?);
        }

        self.pipeline.submit(shape, slot)?;
        let result = slot.buffer.host()?;

        if let Some(expected) = expected {
            let levels = difference(shape, result, expected);
            self.largest_difference = self.largest_difference.max(levels);
            if levels > 1 {
                return Err(format!("differs from the host back end by {levels} levels").into());
            }
        }
        if let Some(path) = &job.output {
            codec::save(path, shape, result)
                .map_err(|cause| format!("cannot write {}: {cause}", path.display()))?;
        }
        Ok(())
    }
}

/// The largest difference between two frames in any sample.
pub(crate) fn difference(shape: Shape, a: &[u8], b: &[u8]) -> u16 {
    if shape.is_16_bit() {
        let pairs = cast_slice::<u8, u16>(a).iter().zip(cast_slice(b));
        pairs.map(|(a, b)| a.abs_diff(*b)).fold(0, u16::max)
    } else {
        a.iter().zip(b).map(|(a, b)| a.abs_diff(*b)).fold(0, u8::max).into()
    }
}
