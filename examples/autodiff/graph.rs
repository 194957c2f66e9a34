//! Reverse-mode differentiation.
//!
//! Each operation makes a node, which holds its result and the nodes that it came from. The backward
//! pass visits them from the latest to the earliest, so a node's gradient is complete before it is
//! passed on. Nothing here decides what to keep: every result lives until its node dies, and the
//! runtime drops and recomputes those that do not fit.

use std::cell::Cell;
use std::collections::BTreeMap;

use gpugc::{Gc, Heap, Result, Trace};

use crate::device::{Device, Matrix, Transpose, Zip};

pub(crate) type Var = Gc<Node>;

#[derive(Trace)]
pub(crate) struct Node {
    pub(crate) value: Matrix,
    origin: Origin,
    /// Above those of the nodes that it came from.
    serial: u64,
}

#[derive(Trace)]
enum Origin {
    Constant,
    Parameter,
    /// The second may be one row, which is added to every row of the first.
    Sum(Var, Var),
    Product(Var, Var),
    Relu(Var),
    /// The sum of the squares of a column.
    Squares(Var),
}

pub(crate) struct Graph<'a> {
    pub(crate) device: &'a Device,
    heap: &'a Heap,
    nodes: Cell<u64>,
}

/// The gradients of the parameters that a loss depends on.
pub(crate) struct Gradients(BTreeMap<u64, Matrix>);

impl Gradients {
    pub(crate) fn take(&mut self, parameter: &Var) -> Option<Matrix> {
        self.0.remove(&parameter.serial)
    }
}

impl<'a> Graph<'a> {
    pub(crate) fn new(device: &'a Device, heap: &'a Heap) -> Self {
        Self { device, heap, nodes: Cell::new(0) }
    }

    fn node(&self, value: Matrix, origin: Origin) -> Var {
        let serial = self.nodes.replace(self.nodes.get() + 1);
        self.heap.alloc(Node { value, origin, serial })
    }

    pub(crate) fn constant(&self, value: Matrix) -> Var {
        self.node(value, Origin::Constant)
    }

    pub(crate) fn parameter(&self, value: Matrix) -> Var {
        self.node(value, Origin::Parameter)
    }

    pub(crate) fn sum(&self, a: &Var, b: &Var) -> Result<Var> {
        let value = self.device.zip(Zip::Add, &a.value, &b.value)?;
        Ok(self.node(value, Origin::Sum(a.clone(), b.clone())))
    }

    pub(crate) fn product(&self, a: &Var, b: &Var) -> Result<Var> {
        let value = self.device.product(&a.value, &b.value, Transpose::Neither)?;
        Ok(self.node(value, Origin::Product(a.clone(), b.clone())))
    }

    pub(crate) fn relu(&self, a: &Var) -> Result<Var> {
        Ok(self.node(self.device.zip(Zip::Gate, &a.value, &a.value)?, Origin::Relu(a.clone())))
    }

    pub(crate) fn squares(&self, a: &Var) -> Result<Var> {
        let value = self.device.product(&a.value, &a.value, Transpose::Left)?;
        Ok(self.node(value, Origin::Squares(a.clone())))
    }

    /// Takes the loss, so that each node dies once its gradient has been passed on.
    pub(crate) fn backward(&self, loss: Var) -> Result<Gradients> {
        let device = self.device;
        let mut waiting = BTreeMap::from([(loss.serial, (loss, device.matrix((1, 1), |_| 1.0)?))]);
        let mut gradients = BTreeMap::new();
        while let Some((serial, (node, gradient))) = waiting.pop_last() {
            let mut pass_to = |to: &Var, part: &dyn Fn() -> Result<Matrix>| -> Result<()> {
                if !matches!(to.origin, Origin::Constant) {
                    let total = match waiting.remove(&to.serial) {
                        Some((_, earlier)) => device.zip(Zip::Add, &earlier, &part()?)?,
                        None => part()?,
                    };
                    waiting.insert(to.serial, (to.clone(), total));
                }
                Ok(())
            };
            match &node.origin {
                Origin::Constant => {}
                Origin::Parameter => _ = gradients.insert(serial, gradient),
                Origin::Sum(a, b) => {
                    pass_to(a, &|| Ok(gradient.clone()))?;
                    pass_to(b, &|| self.with_rows(&gradient, b.value.rows))?;
                }
                Origin::Product(a, b) => {
                    pass_to(a, &|| device.product(&gradient, &b.value, Transpose::Right))?;
                    pass_to(b, &|| device.product(&a.value, &gradient, Transpose::Left))?;
                }
                Origin::Relu(a) => pass_to(a, &|| device.zip(Zip::Gate, &gradient, &node.value))?,
                Origin::Squares(a) => pass_to(a, &|| {
                    let twice = device.zip(Zip::Add, &gradient, &gradient)?;
                    device.zip(Zip::Multiply, &a.value, &twice)
                })?,
            }
        }
        Ok(Gradients(gradients))
    }

    /// The gradient of a term that was one row is the sum of the rows.
    fn with_rows(&self, gradient: &Matrix, rows: usize) -> Result<Matrix> {
        if gradient.rows == rows {
            return Ok(gradient.clone());
        }
        let ones = self.device.matrix((1, gradient.rows), |_| 1.0)?;
        self.device.product(&ones, gradient, Transpose::Neither)
    }
}
