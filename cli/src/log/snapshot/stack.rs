//! Reduces a stack to the line that its reader would look at.
//!
//! A stack runs from the allocator outwards, and mixes C++ and Python frames. Each frame is ranked
//! by whose code it is, and the innermost frame of the best rank is kept. A program that only calls
//! a library, such as a trainer, has one line of its own for everything, so the innermost library
//! frame below that line is kept too.

use deser::de::{Sink, SinkHandle};
use deser::{Deserialize, Error, State};

/// Longer names lose their start, which bounds the work for a name that many frames share.
const LONGEST_NAME: usize = 1024;
const PACKAGE_FOLDERS: [&str; 2] = ["site-packages", "dist-packages"];
const TORCH_PACKAGES: [&str; 3] = ["torch", "functorch", "triton"];
/// These tell a checkout of PyTorch from a user's folder that is also called `torch`.
const TORCH_MODULES: [&str; 10] = [
    "amp",
    "autograd",
    "cuda",
    "distributed",
    "functional.py",
    "fx",
    "nn",
    "optim",
    "serialization.py",
    "utils",
];

#[derive(Clone, Copy, PartialEq, Eq, Hash, Deserialize)]
pub(super) struct Frame<'a> {
    pub(super) filename: &'a str,
    /// An unknown line can be -1, signed or not.
    line: i128,
    pub(super) name: &'a str,
}

/// From the most useful to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Owner {
    User,
    Library,
    /// With the code that it generates.
    Torch,
    /// The backward pass runs on a thread with no Python frames, but this names its operation.
    BackwardNode,
    /// The standard library.
    Python,
    Native,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Stack<'a> {
    pub(super) chosen: Option<Frame<'a>>,
    pub(super) library: Option<Frame<'a>>,
}

impl<'a, 'de: 'a> Deserialize<'de> for Stack<'a> {
    fn deserialize_into<'out>(
        out: &'out mut Option<Self>,
        state: &mut State,
    ) -> SinkHandle<'out, 'de> {
        let stack = Stack::default();
        SinkHandle::arena(Chooser { out, stack, best: Owner::Native, last: None, count: 0 }, state)
    }
}

/// Takes a stack's frames one at a time, so that none is stored.
struct Chooser<'out, 'a> {
    out: &'out mut Option<Stack<'a>>,
    stack: Stack<'a>,
    best: Owner,
    /// The frame that was just read.
    last: Option<Frame<'a>>,
    count: usize,
}

impl Chooser<'_, '_> {
    fn rank_last(&mut self) {
        let Some(frame) = self.last.take().map(Frame::clipped) else { return };
        let owner = frame.owner();
        if owner < self.best {
            let library = self.stack.chosen.filter(|_| self.best == Owner::Library);
            self.stack = Stack { chosen: Some(frame.without_signature()), library };
            self.best = owner;
        }
    }
}

impl<'a, 'de: 'a> Sink<'de> for Chooser<'_, 'a> {
    fn seq(&mut self, _: &mut State) -> Result<(), Error> {
        Ok(())
    }

    fn next_value(&mut self, state: &mut State) -> Result<SinkHandle<'_, 'de>, Error> {
        self.rank_last();
        self.count += 1;
        Ok(match self.best {
            Owner::User => SinkHandle::null(),
            _ => Frame::deserialize_into(&mut self.last, state),
        })
    }

    fn finish(&mut self, _: &mut State) -> Result<(), Error> {
        // gpugc's own snapshots have one frame, which is not Python.
        let only = self.last.filter(|_| self.count == 1).map(Frame::clipped);
        self.rank_last();
        *self.out = Some(Stack { chosen: self.stack.chosen.or(only), ..self.stack });
        Ok(())
    }
}

impl<'a> Frame<'a> {
    pub(super) fn line(&self) -> Option<u32> {
        self.line.try_into().ok().filter(|&line| line > 0)
    }

    fn clipped(self) -> Self {
        let end = |text: &'a str| {
            let mut starts = text.len().saturating_sub(LONGEST_NAME)..;
            starts.find_map(|start| text.get(start..)).unwrap_or_default()
        };
        Self { filename: end(self.filename), name: end(self.name), ..self }
    }

    fn without_signature(self) -> Self {
        self.backward_node().map_or(self, |name| Self { filename: "", line: 0, name })
    }

    fn backward_node(&self) -> Option<&'a str> {
        let (class, _) = self.name.strip_prefix("torch::autograd::")?.split_once("::apply(")?;
        Some(class.strip_prefix("generated::").unwrap_or(class))
    }

    fn owner(&self) -> Owner {
        if !self.is_python() {
            return self.backward_node().map_or(Owner::Native, |_| Owner::BackwardNode);
        }
        if self.filename.starts_with("<frozen ") {
            return Owner::Python;
        }
        if self.filename.starts_with("<eval_with_key>") {
            return Owner::Torch;
        }
        let (mut owner, mut parent) = (Owner::User, "");
        for part in self.filename.split(['/', '\\']) {
            if PACKAGE_FOLDERS.contains(&parent) {
                return if TORCH_PACKAGES.contains(&part) { Owner::Torch } else { Owner::Library };
            }
            let in_checkout =
                parent == "torch" && (part.starts_with('_') || TORCH_MODULES.contains(&part));
            if in_checkout || part.starts_with("torchinductor_") {
                owner = Owner::Torch;
            } else if part == "Lib" || parent.starts_with("lib") && part.starts_with("python3") {
                owner = Owner::Python;
            }
            parent = part;
        }
        owner
    }

    /// Scripts and notebook cells may have no extension, and neither have C++'s standard headers.
    fn is_python(&self) -> bool {
        let has_no_extension = || {
            let file = self.filename.rsplit(['/', '\\']).next().unwrap_or_default();
            self.filename.starts_with('<') || !(file.contains('.') || matches!(file, "" | "??"))
        };
        let is_cpp_name = || self.name.contains("::") || self.name.contains('(');
        self.filename.ends_with(".py")
            || self.line().is_some() && has_no_extension() && !is_cpp_name()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_are_ranked_by_whose_code_they_are() {
        for (filename, name, owner) in [
            ("train.py", "step", Owner::User),
            ("/home/me/torch/train.py", "step", Owner::User),
            ("/home/me/bin/serve", "main", Owner::User),
            ("<ipython-input-3-9f2c>", "<cell line: 1>", Owner::User),
            ("/tmp/ipykernel_7/31.py", "<module>", Owner::User),
            ("/opt/torch/lib/python3.12/site-packages/timm/vit.py", "forward", Owner::Library),
            ("/usr/lib/python3/dist-packages/torch/_tensor.py", "to", Owner::Torch),
            (r"C:\env\Lib\site-packages\torch\nn\init.py", "zeros_", Owner::Torch),
            ("/src/pytorch/torch/nn/functional.py", "relu", Owner::Torch),
            ("/tmp/torchinductor_me/ab/cab.py", "call", Owner::Torch),
            ("<eval_with_key>.4", "forward", Owner::Torch),
            ("/usr/lib/python3.11/copy.py", "deepcopy", Owner::Python),
            ("<frozen runpy>", "_run_code", Owner::Python),
            ("??", "torch::autograd::generated::MmBackward0::apply(int)", Owner::BackwardNode),
            ("??", "_start", Owner::Native),
            ("Python/ceval.c", "_PyEval_Vector", Owner::Native),
            ("/usr/include/c++/11/functional", "std::invoke()", Owner::Native),
        ] {
            assert_eq!(Frame { filename, line: 1, name }.owner(), owner, "{filename}");
        }
    }
}
