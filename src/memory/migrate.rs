//! Moves an array's data: to the device, to the host, or within the device.
//!
//! Each is stream work like any other, so the host does not wait. Spills go down and come up on
//! two streams of the runtime's, to use both directions of the link at once. A step that fails
//! leaves the data where it was.

use std::sync::atomic::Ordering::Relaxed;

use super::DeviceState;
use super::host_buffer::upload_slice;
use super::state::{ArrayState, Contents, HostCopy};
use crate::backend::{Address, Direction, Transfer};
use crate::error::Result;
use crate::log::event;
use crate::order::{Fences, StreamId};
use crate::space::{Fenced, Owner, Space, SpanId};

impl ArrayState {
    /// Takes a block, and fills it from the host's copy. Original data goes up on `user` if that
    /// is given, where it holds up no other stream's uploads.
    pub(crate) fn load(
        &mut self,
        mut fenced: Fenced,
        user: Option<StreamId>,
        memory: &DeviceState,
    ) -> Result<()> {
        let (order, address) = (&memory.order, fenced.block.address);
        let Some(host) = &mut self.host else {
            self.set_block(fenced);
            return Ok(());
        };
        let stream =
            user.filter(|_| matches!(host, HostCopy::Original(_))).unwrap_or(memory.own_streams.up);
        memory.traffic.loading.fetch_add(1, Relaxed);
        let loaded = order.wait_all(stream, &fenced.fences).and_then(|()| match host {
            HostCopy::Original(data) => {
                upload_slice(memory, (**data).as_ref(), address, stream, || ())
            }
            HostCopy::Spill(pieces) => copy_pieces(memory, Direction::Up, pieces, address),
        });
        memory.traffic.loading.fetch_sub(1, Relaxed);
        let stamp = order.stamp_eagerly(stream);
        if let Err(error) = loaded {
            fenced.fences.add(stamp);
            memory.give_up(fenced, None);
            return Err(error);
        }
        if let Some(user) = user.filter(|&user| user != stream) {
            // An event here lets the arrays used so far be evicted without waiting for this one.
            order.stamp_eagerly(user);
        }
        event!(TRACE, "load", bytes = fenced.block.len);
        memory.traffic.loaded.fetch_add(fenced.block.len as u64, Relaxed);
        self.set_block(Fenced { block: fenced.block, fences: stamp.into() });
        Ok(())
    }

    /// Whether giving up the block would take a copy.
    pub(crate) fn is_dirty(&self) -> bool {
        self.contents == Contents::Set && self.host.is_none()
    }

    /// Gives up the block of an array with no claims, saving its contents if need be.
    pub(crate) fn evict(&mut self, memory: &DeviceState) -> Result<Option<Fenced>> {
        let Some(block) = self.block.as_ref().filter(|_| self.borrows.is_empty()) else {
            return Ok(None);
        };
        let (order, down, len) = (&memory.order, memory.own_streams.down, block.len);
        if self.is_dirty() {
            let mut pieces = memory.spills.take_pieces(len, order)?;
            let saved = (order.wait_all(down, &self.usage.writes))
                .and_then(|()| copy_pieces(memory, Direction::Down, &mut pieces, block.address));
            self.usage.read(order.stamp(down), saved.is_ok());
            order.stamp_eagerly(down);
            self.host = Some(HostCopy::Spill(pieces));
            saved.inspect_err(|_| self.drop_host_copy(memory))?;
        }
        event!(DEBUG, "evict", bytes = len);
        memory.traffic.evicted.fetch_add(len as u64, Relaxed);
        Ok(self.take_block())
    }

    /// Moves the block of an array with no claims to the start of a free span, which is either
    /// long enough or just before the block. Returns the block's new span.
    pub(crate) fn relocate(
        &mut self,
        target: SpanId,
        owner: Owner,
        space: &mut Space,
        memory: &DeviceState,
    ) -> Result<Option<SpanId>> {
        let Some(block) = self.block.as_ref().filter(|_| self.borrows.is_empty()) else {
            return Ok(None);
        };
        let (order, stream, len) = (&memory.order, memory.own_streams.moves, block.len);
        let (to, from) = (space.address(target), block.address);
        order.wait_all(stream, space.fences(target))?;
        order.wait_all(stream, &self.usage.all())?;
        let copy = Transfer { direction: Direction::Within, to, from, len };
        // SAFETY: both ranges are mapped, the stream is behind all work on them, and the stamps
        // below put all later work behind the copy.
        order.driver.call(|device| unsafe { device.copy(copy, order.raw_stream(stream)) })?;
        let stamp = order.stamp(stream);
        if let Some(block) = self.block.take() {
            space.release(Fenced { block, fences: stamp.into() }, order);
        }
        self.block = Some(space.take(target, len, owner).block);
        self.usage.supersede(stamp);
        memory.traffic.moved.fetch_add(len as u64, Relaxed);
        Ok(Some(target))
    }
}

/// Copies between a block and the pieces of its spill, on the runtime's stream for that direction.
/// The caller has put that stream behind the block's fences, and stamps the block.
fn copy_pieces(
    memory: &DeviceState,
    direction: Direction,
    pieces: &mut [Fenced],
    mut address: Address,
) -> Result<()> {
    let order = &memory.order;
    let stream =
        if direction == Direction::Up { memory.own_streams.up } else { memory.own_streams.down };
    for Fenced { block, fences } in pieces {
        let (to, from) = match direction {
            Direction::Up => (address, block.address),
            _ => (block.address, address),
        };
        order.wait_all(stream, fences)?;
        let copy = Transfer { direction, to, from, len: block.len };
        // SAFETY: the stream is behind all work on both ranges, and both are stamped after it.
        order.driver.call(|device| unsafe { device.copy(copy, order.raw_stream(stream)) })?;
        *fences = Fences::from(order.stamp(stream));
        address += block.len;
    }
    Ok(())
}
