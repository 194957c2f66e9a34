//! The work that a stream can be given: which bytes it touches, and running it.

use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::{ptr, slice};

use smallvec::{SmallVec, smallvec};

use super::memory::{Side, span};
use super::{Checked, Stop, violation};
use crate::backend::{Address, Direction, Transfer, os};
use crate::error::{Error, panic_message};

const ALIGNMENT: usize = 256;

type Body = dyn Fn(&[&[u8]], &mut [&mut [u8]]) + Send + Sync;

pub(super) enum Work {
    Copy(Transfer),
    /// At least one copy, from `copy_many`.
    Batch(Vec<Transfer>),
    /// One device's side of a copy with a peer. One of the two halves moves the bytes.
    Half {
        copy: Transfer,
        is_target: bool,
        runs: bool,
    },
    Zero(Address, usize),
    Kernel {
        inputs: Vec<(Address, usize)>,
        outputs: Vec<(Address, usize)>,
        body: Box<Body>,
    },
}

pub(super) struct Touch {
    pub(super) range: Range<Address>,
    pub(super) side: Side,
    pub(super) write: bool,
    /// It may be page-locked memory in place of the device's.
    pub(super) may_be_host: bool,
}

impl Touch {
    fn new(address: Address, len: usize, side: Side, write: bool) -> Checked<Self> {
        Ok(Self { range: span(address, len)?, side, write, may_be_host: false })
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.range.start < other.range.end && other.range.start < self.range.end
    }
}

impl Work {
    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::Copy(Transfer { direction: Direction::Up, .. }) => "an upload",
            Self::Copy(Transfer { direction: Direction::Down, .. }) => "a download",
            Self::Copy(_) => "a copy",
            Self::Batch(_) => "a batch of copies",
            Self::Half { .. } => "a copy with another device",
            Self::Zero(..) => "a fill",
            Self::Kernel { .. } => "a kernel",
        }
    }

    /// The ranges that the work reads and writes, if they make sense together.
    pub(super) fn touches(&self) -> Checked<SmallVec<[Touch; 4]>> {
        match self {
            &Self::Copy(Transfer { direction, to, from, len }) => {
                let side = |pinned| if direction == pinned { Side::Host } else { Side::Device };
                let source = Touch::new(from, len, side(Direction::Up), false)?;
                let mut target = Touch::new(to, len, side(Direction::Down), true)?;
                target.may_be_host = direction == Direction::Up;
                if source.overlaps(&target) && (to >= from || (to | from | len) % ALIGNMENT != 0) {
                    violation!(
                        "the copy from {:#x?} to {:#x?} overlaps itself, so it must go downward \
                         and be aligned to {ALIGNMENT} bytes",
                        source.range,
                        target.range
                    );
                }
                Ok(smallvec![source, target])
            }
            Self::Batch(copies) => batch_touches(copies),
            &Self::Half { copy, is_target, .. } => Ok(Self::Copy(copy)
                .touches()?
                .into_iter()
                .filter(|it| it.write == is_target)
                .collect()),
            &Self::Zero(address, len) => {
                Ok(smallvec![Touch::new(address, len, Side::Device, true)?])
            }
            Self::Kernel { inputs, outputs, .. } => {
                let mut touches = SmallVec::<[Touch; 4]>::new();
                for (ranges, write) in [(inputs, false), (outputs, true)] {
                    for &(address, len) in ranges.iter().filter(|&&(_, len)| len > 0) {
                        let touch = Touch::new(address, len, Side::Device, write)?;
                        if write && touches.iter().any(|other| other.overlaps(&touch)) {
                            return Err(Stop::Failed(Error::conflict(
                                "two arguments of a simulated kernel",
                            )));
                        }
                        touches.push(Touch { may_be_host: true, ..touch });
                    }
                }
                Ok(touches)
            }
        }
    }

    /// # Safety
    ///
    /// [`touches`](Self::touches) succeeded, and its ranges are host memory that nothing else is
    /// using in a way that conflicts. For a half that runs, so are those of the other half.
    pub(super) unsafe fn run(&self) -> Checked<()> {
        // SAFETY: the caller vouches for the ranges. `ptr::copy` allows overlap, and `touches` lets
        // no output of a kernel overlap another of its ranges.
        unsafe {
            let copy = |it: &Transfer| ptr::copy(os::pointer(it.from), os::pointer(it.to), it.len);
            match self {
                Self::Copy(one) | Self::Half { copy: one, runs: true, .. } => copy(one),
                Self::Half { .. } => {}
                Self::Batch(copies) => copies.iter().for_each(copy),
                &Self::Zero(address, len) => os::pointer(address).write_bytes(0, len),
                Self::Kernel { inputs, outputs, body } => {
                    let read = |&(at, len): &_| slice::from_raw_parts(start(at, len), len);
                    let write = |&(at, len): &_| slice::from_raw_parts_mut(start(at, len), len);
                    let inputs: SmallVec<[_; 4]> = inputs.iter().map(read).collect();
                    let mut outputs: SmallVec<[_; 4]> = outputs.iter().map(write).collect();
                    return contain(|| body(&inputs, &mut outputs));
                }
            }
        }
        Ok(())
    }
}

fn batch_touches(copies: &[Transfer]) -> Checked<SmallVec<[Touch; 4]>> {
    let mut touches = SmallVec::<[Touch; 4]>::new();
    for copy in copies {
        if copy.direction == Direction::Within || copy.direction != copies[0].direction {
            violation!("the copies of a batch must all go up or all go down");
        }
        if (copy.to | copy.from | copy.len) % ALIGNMENT != 0 {
            violation!("{copy:#x?} is in a batch, so it must be aligned to {ALIGNMENT} bytes");
        }
        touches.extend(Work::Copy(*copy).touches()?);
    }
    // The sources are all on the other side, so only the targets can conflict.
    touches.sort_by_key(|touch| (touch.write, touch.range.start));
    if let Some([a, b]) =
        touches.windows(2).find(|pair| pair[0].write && pair[0].overlaps(&pair[1]))
    {
        violation!("two copies of a batch conflict, writing {:#x?} and {:#x?}", a.range, b.range);
    }
    Ok(touches)
}

/// An empty range may have any address, but its slice must be aligned for every element type.
fn start(address: Address, len: usize) -> *mut u8 {
    if len == 0 { ptr::without_provenance_mut(ALIGNMENT) } else { os::pointer(address) }
}

fn contain(kernel: impl FnOnce()) -> Checked<()> {
    let Err(payload) = panic::catch_unwind(AssertUnwindSafe(kernel)) else { return Ok(()) };
    Err(Stop::Panic(format!("a kernel panicked: {}", panic_message(payload))))
}
