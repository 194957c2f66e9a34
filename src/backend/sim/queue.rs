//! Work that has not run yet, and the seeded choice of what runs next.
//!
//! Jobs form a graph in which each waits for at most two earlier ones: a job of work waits for its
//! stream's last job, and an empty job joins two streams. A job leaves the map when it has run, so
//! a stream or an event needs only one number to know whether it is complete.

use std::collections::BTreeMap;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Checked;
use super::work::Work;

/// With more jobs than this, the oldest run.
pub(super) const CAPACITY: usize = 4096;

/// The default names no job, and so counts as having run.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct JobId(u64);

struct Job {
    work: Option<Arc<[Work]>>,
    /// The jobs that it waits for and that have not run.
    after: SmallVec<[JobId; 2]>,
    followers: SmallVec<[JobId; 2]>,
}

pub(super) struct Queue {
    jobs: BTreeMap<JobId, Job>,
    /// Every job that waits for nothing, among some that have since run.
    ready: Vec<JobId>,
    last: JobId,
    random: u64,
}

impl Queue {
    pub(super) fn new(seed: u64) -> Self {
        Self { jobs: BTreeMap::new(), ready: Vec::new(), last: JobId::default(), random: seed }
    }

    pub(super) fn has_run(&self, job: JobId) -> bool {
        !self.jobs.contains_key(&job)
    }

    /// Queues work, or with `None` only the time that it takes.
    ///
    /// # Safety
    ///
    /// The work meets the terms of [`Work::run`] at any time after `after` has run, until it has
    /// run itself or the queue is cleared.
    pub(super) unsafe fn push(&mut self, work: Option<Arc<[Work]>>, after: JobId) -> JobId {
        self.insert(work, &[after])
    }

    /// A job that has run only when both of these have.
    pub(super) fn join(&mut self, a: JobId, b: JobId) -> JobId {
        if a == b || self.has_run(b) {
            a
        } else if self.has_run(a) {
            b
        } else {
            self.insert(None, &[a, b])
        }
    }

    fn insert(&mut self, work: Option<Arc<[Work]>>, after: &[JobId]) -> JobId {
        self.last.0 += 1;
        let mut job = Job { work, after: SmallVec::new(), followers: SmallVec::new() };
        for id in after {
            if let Some(earlier) = self.jobs.get_mut(id) {
                earlier.followers.push(self.last);
                job.after.push(*id);
            }
        }
        if job.after.is_empty() {
            self.ready.push(self.last);
        }
        self.jobs.insert(self.last, job);
        self.last
    }

    /// Lets a little time pass: often none, and at most an eighth of the queue.
    pub(super) fn progress(&mut self) -> Checked<()> {
        if self.jobs.is_empty() || self.below(2) == 0 {
            return Ok(());
        }
        let mut steps = 1 + self.below(self.jobs.len().div_ceil(8));
        while steps > 0 && !self.ready.is_empty() {
            let chosen = self.below(self.ready.len());
            let id = self.ready.swap_remove(chosen);
            steps -= usize::from(!self.has_run(id));
            self.run(id)?;
        }
        Ok(())
    }

    /// Runs a job and all that it waits for, and nothing else.
    pub(super) fn finish(&mut self, job: JobId) -> Checked<()> {
        let mut path = vec![job];
        while let Some(&id) = path.last() {
            match *self.jobs.get(&id).map_or(&[][..], |job| &job.after) {
                [only] => path.push(only),
                [a, b] => path.push([a, b][self.below(2)]),
                _ => {
                    path.pop();
                    self.run(id)?;
                }
            }
        }
        Ok(())
    }

    /// Keeps the queue's memory bounded.
    pub(super) fn trim(&mut self) -> Checked<()> {
        while self.jobs.len() > CAPACITY
            && let Some((&oldest, _)) = self.jobs.first_key_value()
        {
            self.run(oldest)?;
        }
        if self.ready.len() > 2 * self.jobs.len() + 64 {
            self.ready.retain(|id| self.jobs.contains_key(id));
        }
        Ok(())
    }

    pub(super) fn clear(&mut self) {
        self.jobs.clear();
        self.ready.clear();
    }

    /// Runs a job that waits for nothing, unless it has run already.
    fn run(&mut self, id: JobId) -> Checked<()> {
        let Some(job) = self.jobs.remove(&id) else { return Ok(()) };
        for next in job.followers {
            if let Some(follower) = self.jobs.get_mut(&next) {
                follower.after.retain(|earlier| *earlier != id);
                if follower.after.is_empty() {
                    self.ready.push(next);
                }
            }
        }
        // SAFETY: the caller of `push` vouched for the work, and what it waited for has run.
        job.work.as_deref().unwrap_or_default().iter().try_for_each(|work| unsafe { work.run() })
    }

    /// A number less than `bound`, by SplitMix64.
    fn below(&mut self, bound: usize) -> usize {
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mut bits = self.random;
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((u128::from(bits ^ (bits >> 31)) * bound as u128) >> 64) as usize
    }

    #[cfg(test)]
    pub(super) fn size(&self) -> usize {
        self.jobs.len() + self.ready.len()
    }
}
