//! Arrays that the runtime can make again.

use std::any::{Any, TypeId};
use std::mem;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;

use super::Runtime;
use crate::array::{Allocate, Array, List, Outputs, Stack, Wants};
use crate::error::{Error, Result};
use crate::memory::Source;
use crate::space::Fit;
use crate::stream::{BorrowRequest, CallSite, Draft, RawGuard, RawGuards, Stream, Stress};
use crate::thread;

impl Runtime {
    /// Allocates `outputs`, guards them and the `inputs`, and calls `work` to queue what fills them.
    /// The inputs and the closure become the outputs' *recipe*. Under pressure the runtime may then
    /// drop an output rather than spill it, and the next guard calls `work` again.
    ///
    /// `inputs` are what [`Stream::guards`] takes, or `()`. One that is [`writing`](Array::writing)
    /// is updated in place, and its new contents get the recipe too. The results are ordinary
    /// arrays, and writing, freeing or dropping an input never changes them.
    ///
    /// `work` may run again inside any call that needs an output, on that call's thread. So it must:
    ///
    /// - set every element of the outputs to the same bytes each time, from its guards and the
    ///   values that it owns. [`Builder::stress`](crate::Builder::stress) checks that;
    /// - queue its work on the stream that it is given, which is that call's;
    /// - take no lock that the program holds while it uses arrays.
    ///
    /// There is no recipe if an input is a view that is loaded without the rest of its array, or
    /// if it uses any array but through its guards. So ask for scratch memory as
    /// a further output. If it fails or panics, the call that ran it gives the error, and no other
    /// array is harmed.
    ///
    /// ```
    /// # use gpugc::{Backend, Output, Runtime};
    /// # let rt = Runtime::builder().backend(Backend::Host).build()?;
    /// # let stream = rt.stream()?;
    /// let x = rt.array(vec![3; 1 << 20])?;
    /// let y = rt.compute(x.reading(), Output::<i32>::new(x.len()), &stream, |x, mut y, _stream| {
    ///     // On a GPU: _stream.launch(&square).arg(&x).arg(&mut y).run(config)
    ///     y.host()?.iter_mut().zip(x.host()?).for_each(|(y, x)| *y = x * x);
    ///     Ok(())
    /// })?;
    /// y.evict()?;
    /// x.fill_zero(&stream)?;
    /// assert_eq!(y.slice(..2)?.to_vec(&stream)?, [9, 9]);
    /// # Ok::<(), gpugc::Error>(())
    /// ```
    #[inline]
    #[track_caller]
    pub fn compute<I, O, F>(
        &self,
        inputs: I,
        outputs: O,
        stream: &Stream,
        work: F,
    ) -> Result<O::Arrays>
    where
        I: Wants,
        O: Outputs,
        F: for<'s> Fn(I::Guards<'s>, O::Guards<'s>, &'s Stream) -> Result<()>,
        F: Send + Sync + 'static,
    {
        Maker { rt: self, stream, source: Location::caller() }.run(inputs, outputs, None, work)
    }

    /// As [`compute`](Self::compute), for work whose time is known. The runtime goes by `cost`, and
    /// does not time the work. [`Duration::MAX`] makes it spill for as long as the host has room.
    #[inline]
    #[track_caller]
    pub fn compute_with_cost<I, O, F>(
        &self,
        inputs: I,
        outputs: O,
        cost: Duration,
        stream: &Stream,
        work: F,
    ) -> Result<O::Arrays>
    where
        I: Wants,
        O: Outputs,
        F: for<'s> Fn(I::Guards<'s>, O::Guards<'s>, &'s Stream) -> Result<()>,
        F: Send + Sync + 'static,
    {
        let maker = Maker { rt: self, stream, source: Location::caller() };
        maker.run(inputs, outputs, Some(cost), work)
    }
}

struct Maker<'a> {
    rt: &'a Runtime,
    stream: &'a Stream,
    source: Source,
}

impl Allocate for Maker<'_> {
    #[inline]
    fn allocate<T: Pod>(&self, len: usize) -> Result<Array<T>> {
        self.rt.allocate_for(self.source, len, Fit::Quick, self.stream)
    }
}

impl Maker<'_> {
    #[inline]
    fn run<I, O, F>(
        &self,
        inputs: I,
        outputs: O,
        cost: Option<Duration>,
        work: F,
    ) -> Result<O::Arrays>
    where
        I: Wants,
        O: Outputs,
        F: for<'s> Fn(I::Guards<'s>, O::Guards<'s>, &'s Stream) -> Result<()>,
        F: Send + Sync + 'static,
    {
        let Self { rt, stream, source } = *self;
        let (may_evict, stress) = (rt.ladder.settings.evict, rt.ladder.settings.stress);
        let arrays = outputs.allocate(self)?;
        // This scope ends the borrows of `arrays`. Calling `drop` would copy the list and the draft.
        {
            let mut list = List::default();
            inputs.list(&mut list);
            O::list(&arrays, &mut list);
            let List { requests, shape } = &mut list;
            self.check_runtime(requests)?;
            let mut draft = Draft::new(requests, stream);
            let (from, to);
            if let Some(read) = inputs.try_fast(stream)
                && let Some(written) = O::try_fast(&arrays, stream)
            {
                (from, to) = (read, written);
            } else {
                let opened = &mut Stack::new(RawGuard::all(requests, stream)?, shape);
                (from, to) = (I::build(opened), O::build(opened));
            }
            let is_recipe =
                (may_evict || stress) && draft.complete(TypeId::of::<F>(), cost.is_none());
            let uses = thread::uses();
            stream.run_closure(source, || work(from, to, stream))?;
            // Any other array that it used could have changed, or might not fit, the next time.
            if is_recipe && thread::uses() == uses {
                let site =
                    CallSite { call: call::<I, O, F>, shape: mem::take(shape), source, cost };
                draft.record(site, work, stress.then_some(Stress { may_evict }))?;
            }
        }
        Ok(arrays)
    }

    #[inline]
    fn check_runtime(&self, requests: &[BorrowRequest]) -> Result<()> {
        let is_own = |memory| Arc::ptr_eq(self.rt.memory(), memory);
        if !is_own(self.stream.memory()) || !requests.iter().all(|it| is_own(&it.header.memory)) {
            return Err(Error::Foreign("stream"));
        }
        self.rt.memory().driver().check()
    }
}

fn call<'s, I, O, F>(
    code: &dyn Any,
    guards: RawGuards<'s>,
    shape: &[usize],
    stream: &'s Stream,
) -> Result<()>
where
    I: Wants,
    O: Outputs,
    F: for<'g> Fn(I::Guards<'g>, O::Guards<'g>, &'g Stream) -> Result<()> + 'static,
{
    let work = code.downcast_ref::<F>().expect("the closure is kept with its own `call`");
    let opened = &mut Stack::new(guards, shape);
    work(I::build(opened), O::build(opened), stream)
}
